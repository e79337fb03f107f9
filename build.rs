//! Generates the NRI message types with a parser written in Rust, so that no protoc is needed.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use protobuf_codegen::{Codegen, Customize};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto/nri.proto");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    Codegen::new()
        .pure()
        .include("proto")
        .input("proto/nri.proto")
        .customize(Customize::default().lite_runtime(true).gen_mod_rs(false))
        .out_dir(&out)
        .run()?;
    // The generated file opens with inner attributes, which `include!` accepts only behind a `mod`.
    fs::write(out.join("wire.rs"), format!("#[path = {:?}]\nmod wire;\n", out.join("nri.rs")))?;
    Ok(())
}
