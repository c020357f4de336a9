/// rustls grows and shrinks each connection's buffer. With glibc's allocator, the holes that this leaves make an idle
/// tunnel a third larger.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    apilb::main()
}
