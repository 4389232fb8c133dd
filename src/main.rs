fn main() -> std::process::ExitCode {
    draftree::command_line()
}
