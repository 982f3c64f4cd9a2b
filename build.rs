//! Compiles `proto/` without an installed protoc.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).include_source_info(true).open_file("podherd/v1/service.proto")?;
    fs::write(out.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;

    // Sorted maps make equal tasks encode to equal bytes.
    let mut messages = tonic_prost_build::Config::new();
    messages.btree_map(["."]).enable_type_names();
    tonic_prost_build::configure()
        .build_server(false)
        .compile_fds_with_config(compiler.file_descriptor_set(), messages)?;

    // The server sends tasks that are already encoded, so it gets response types of its own.
    let server = out.join("server");
    fs::create_dir_all(&server)?;
    tonic_prost_build::configure()
        .build_client(false)
        .out_dir(server)
        .extern_path(".podherd.v1", "crate::api")
        .extern_path(".podherd.v1.WatchTaskStatesResponse", "crate::feed::Frame")
        .extern_path(".podherd.v1.WatchJobStatesResponse", "crate::feed::Frame")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
