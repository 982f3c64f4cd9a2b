fn main() -> std::process::ExitCode {
    podherd::cli::main()
}
