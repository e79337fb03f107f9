//! Generates the message types of NRI and of kubelet's APIs with a parser written in Rust, so that no protoc is needed.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use protobuf_codegen::{Codegen, Customize};

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for name in ["nri", "podresources", "dra"] {
        let proto = format!("proto/{name}.proto");
        println!("cargo::rerun-if-changed={proto}");
        Codegen::new()
            .pure()
            .include("proto")
            .input(proto)
            .customize(Customize::default().lite_runtime(true).gen_mod_rs(false))
            .out_dir(&out)
            .run()?;
        // The generated file opens with inner attributes, which `include!` accepts only behind a `mod`.
        let module = format!("#[path = {:?}]\nmod wire;\n", out.join(format!("{name}.rs")));
        fs::write(out.join(format!("{name}_wire.rs")), module)?;
    }
    Ok(())
}
