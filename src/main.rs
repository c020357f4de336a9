fn main() -> std::process::ExitCode {
    apilb::main()
}
