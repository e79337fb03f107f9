fn main() -> std::process::ExitCode {
    corepin::main()
}
