//! The programs that `hack/e2e-dra` needs. The first argument names one.

mod cluster;
mod gpu_driver;
mod scheduling;
#[path = "../support/mod.rs"]
mod support;

fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("gpu-driver") => gpu_driver::run(),
        Some("scheduling") => scheduling::run(),
        _ => panic!("run this through hack/e2e-dra"),
    }
}
