//! Reading the text files that people hand to podherd, however their editor or shell saved them.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, anyhow, ensure};
use encoding_rs::{Encoding, UTF_8};

/// Deeper than any Kubernetes object, and far from the stack's limit.
const MAX_YAML_DEPTH: usize = 64;

/// Reads a file, or standard input for `-`.
pub fn read_text(path: &Path, max_mib: u64) -> anyhow::Result<String> {
    let source: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(std::io::stdin()),
        _ => Box::new(File::open(path).context("cannot open it")?),
    };
    let (mut bytes, max_bytes) = (Vec::new(), max_mib << 20);
    source.take(max_bytes + 1).read_to_end(&mut bytes).context("cannot read it")?;
    ensure!(bytes.len() as u64 <= max_bytes, "it is larger than the limit of {max_mib} MiB");
    decode(&bytes)
}

/// Reads a token, a key or a certificate. An error names the file.
pub fn read_credential(path: &Path) -> anyhow::Result<String> {
    read_text(path, 1).with_context(|| path.display().to_string())
}

fn decode(bytes: &[u8]) -> anyhow::Result<String> {
    let (encoding, mark_length) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    let bytes = &bytes[mark_length..];
    let (text, is_damaged) = encoding.decode_without_bom_handling(bytes);
    // No text has a zero byte, but UTF-16 that is read as UTF-8 has many.
    ensure!(!text.contains('\0'), "it has a zero byte, as UTF-16 with no byte-order mark does; save the file as UTF-8");
    if is_damaged {
        let line = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default().matches('\n').count() + 1;
        return Err(anyhow!("line {line} is not valid {}; save the file as UTF-8", encoding.name()));
    }
    // Files that were joined with `cat` have a mark at the start of each.
    Ok(text.replace("\n\u{feff}", "\n"))
}

/// Reads each document of a YAML text. An error is one line, with its position and no quotation.
pub fn parse_yaml<T: serde::de::DeserializeOwned>(text: &str) -> anyhow::Result<Vec<T>> {
    // The file's size is already bounded, so only depth and aliases need a budget.
    let mut budget = serde_saphyr::Budget::default();
    budget.max_depth = MAX_YAML_DEPTH;
    budget.max_documents = usize::MAX;
    budget.max_nodes = 2 * text.len() + 1000;
    budget.max_events = 4 * text.len() + 1000;
    budget.max_total_scalar_bytes = 4 * text.len() + 1000;
    let mut options = serde_saphyr::Options::default();
    options.budget = Some(budget);
    options.with_snippet = false;
    serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| {
        // The parser words this one for programmers.
        let empty = "cannot deserialize null into string; use Option<String>";
        anyhow!(error.to_string().replace(empty, "a value is empty; fill it in, or leave its key out"))
    })
}
