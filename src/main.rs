/// rustls grows and shrinks each connection's buffer. With glibc's allocator, the holes that this leaves cost an idle
/// tunnel half as much again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    apilb::main()
}
