/// Each pod takes dozens of small allocations. This saves about a tenth of a sync's CPU over glibc's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    podherd::cli::main()
}
