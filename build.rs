//! Compiles `proto/` without an installed protoc.

use std::{env, error::Error, fs, path::PathBuf};

use protox::prost_reflect::{DescriptorPool, FieldDescriptor, Kind};
use tonic_prost_build::Config;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).include_source_info(true).open_file("podherd/v1/service.proto")?;
    fs::write(out.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;

    // Sorted maps make equal tasks encode to equal bytes.
    let mut messages = Config::new();
    messages.btree_map(["."]).enable_type_names();
    derive_json(&mut messages, &compiler.descriptor_pool());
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

/// Has serde write each message as proto3 JSON, with the help of src/api/json.rs.
fn derive_json(config: &mut Config, contract: &DescriptorPool) {
    config.type_attribute(".podherd.v1", "#[derive(serde::Serialize)]");
    // These paths have no leading dot, so that a oneof's attribute is not given to its members too.
    let mut add = |path: &str, attribute: &str| {
        config.field_attribute(path, format!("#[serde({attribute})]"));
    };
    for enumeration in contract.all_enums() {
        for value in enumeration.values() {
            add(&format!("{}.{}", enumeration.full_name(), value.name()), &format!("rename = {:?}", value.name()));
        }
    }
    for field in contract.all_messages().flat_map(|message| Vec::from_iter(message.fields())) {
        let mut path = field.full_name().to_owned();
        match field.containing_oneof().filter(|oneof| !oneof.is_synthetic()) {
            Some(oneof) => path = format!("{}.{}", oneof.full_name(), field.name()),
            None => add(&path, r#"skip_serializing_if = "crate::api::json::is_default""#),
        }
        add(&path, &format!("rename = {:?}", field.json_name()));
        if let Some(function) = json_function(&field) {
            add(&path, &format!(r#"serialize_with = "crate::api::json::{function}""#));
        }
    }
    for oneof in contract.all_messages().flat_map(|message| Vec::from_iter(message.oneofs())) {
        add(oneof.full_name(), "flatten");
    }
}

/// The function that writes a field, where serde's own way is not proto3's.
fn json_function(field: &FieldDescriptor) -> Option<String> {
    let function = match field.kind() {
        Kind::Enum(enumeration) if field.is_list() => &format!("names::<crate::api::{}, _>", enumeration.name()),
        Kind::Enum(enumeration) => &format!("name::<crate::api::{}, _>", enumeration.name()),
        Kind::Int64 => "text",
        Kind::Bytes => "base64",
        Kind::Message(message) if message.package_name() == "google.protobuf" => "optional_text",
        Kind::Message(entry) if field.is_map() && entry.map_entry_value_field().kind() == Kind::Int64 => "texts_by_key",
        _ => return None,
    };
    Some(function.into())
}
