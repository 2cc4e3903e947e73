fn main() -> std::process::ExitCode {
    towline_node::main(&std::env::args().skip(1).collect::<Vec<_>>()).into()
}
