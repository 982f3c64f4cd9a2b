//! Printing, for people and for scripts.

use std::{
    borrow::Cow,
    io::{self, BufWriter, Write},
    time::Duration,
};

use serde::Serialize;
use tabwriter::TabWriter;

use crate::api;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum OutputFormat {
    Text,
    /// proto3 JSON, one message a line
    Json,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Output {
    /// How to print
    #[arg(short = 'o', long = "output", value_name = "FORMAT", default_value = "text", help_heading = None)]
    format: OutputFormat,
}

impl Output {
    pub fn is_json(self) -> bool {
        self.format == OutputFormat::Json
    }

    /// Prints `message` as a line of JSON, or else what `text` gives.
    pub fn print(self, message: &impl Serialize, text: impl FnOnce() -> String) -> anyhow::Result<()> {
        print(&self.render(message, text)?)
    }

    /// What `print` would print.
    pub fn render(self, message: &impl Serialize, text: impl FnOnce() -> String) -> serde_json::Result<String> {
        if self.is_json() { json_line(message) } else { Ok(text()) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum TableFormat {
    Text,
    /// A table with more columns
    Wide,
    /// proto3 JSON, one message a line
    Json,
}

/// As `Output`, for a command that prints a table.
#[derive(Clone, Copy, clap::Args)]
pub struct WideOutput {
    /// How to print
    #[arg(short = 'o', long = "output", value_name = "FORMAT", default_value = "text", help_heading = None)]
    format: TableFormat,
}

impl WideOutput {
    pub fn is_wide(self) -> bool {
        self.format == TableFormat::Wide
    }

    pub fn plain(self) -> Output {
        Output { format: if self.format == TableFormat::Json { OutputFormat::Json } else { OutputFormat::Text } }
    }
}

/// Unlike `print!`, this does not panic on a closed pipe.
pub fn print(text: &str) -> anyhow::Result<()> {
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// Prints many pieces in few writes.
pub fn print_all(pieces: impl IntoIterator<Item = serde_json::Result<String>>) -> anyhow::Result<()> {
    let mut stdout = BufWriter::with_capacity(64 << 10, io::stdout());
    for piece in pieces {
        stdout.write_all(piece?.as_bytes())?;
    }
    Ok(stdout.flush()?)
}

pub fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    print(&json_line(value)?)
}

/// One line of JSON, which a terminal does not act on either.
pub fn json_line(value: &impl Serialize) -> serde_json::Result<String> {
    let json = serde_json::to_string(value)?;
    if is_plain(&json) {
        return Ok(json + "\n");
    }
    // serde_json escapes only C0 controls. The others can only be inside strings, where `\uXXXX` means the same.
    let mut line = String::new();
    for c in json.chars() {
        if is_active(c) { line += &format!("\\u{:04x}", u32::from(c)) } else { line.push(c) }
    }
    Ok(line + "\n")
}

/// Whether it is all printable ASCII, as nearly every text is. With no early exit, many bytes are checked at once.
fn is_plain(text: &str) -> bool {
    text.bytes().fold(true, |is_plain, byte| is_plain & matches!(byte, b' '..=b'~'))
}

/// Whether a terminal would act on it: a control, a line separator or a bidirectional override.
fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Text from pods and callers, with whatever a terminal would act on spelled out.
pub fn printable(text: &str) -> Cow<'_, str> {
    if is_plain(text) {
        return text.into();
    }
    text.chars().map(|c| if is_active(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// The same for text that keeps its lines and tabs.
pub fn printable_lines(text: &str) -> String {
    let pieces =
        text.split_inclusive(['\n', '\t']).map(|piece| piece.split_at(piece.trim_end_matches(['\n', '\t']).len()));
    pieces.flat_map(|(piece, end)| [printable(piece), end.into()]).collect()
}

/// Aligns `rows` in columns, each line beginning with `indent`. Cells are made printable.
pub fn table(indent: &str, rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>) -> String {
    let mut writer = TabWriter::new(Vec::new());
    for row in rows {
        // Writing to a vector can't fail.
        let _ = writeln!(
            writer,
            "{}",
            Vec::from_iter(row.into_iter().map(|cell| printable(&cell).into_owned())).join("\t")
        );
    }
    let aligned = writer.into_inner().unwrap_or_default();
    String::from_utf8_lossy(&aligned).lines().map(|line| format!("{indent}{}\n", line.trim_end())).collect()
}

/// A time in whole seconds, in UTC.
pub fn time(time: Option<prost_types::Timestamp>) -> String {
    time.and_then(api::from_timestamp).map(|time| format!("{time:.0}")).unwrap_or_default()
}

/// A duration in its two largest units, such as `45s`, `3m20s` or `2d4h`.
pub fn short_duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let (large, small) = match seconds {
        ..60 => return format!("{seconds}s"),
        60..3600 => ((60, "m"), (1, "s")),
        3600..86_400 => ((3600, "h"), (60, "m")),
        _ => ((86_400, "d"), (3600, "h")),
    };
    match seconds % large.0 / small.0 {
        0 => format!("{}{}", seconds / large.0, large.1),
        rest => format!("{}{}{rest}{}", seconds / large.0, large.1, small.1),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn json_spells_out_what_a_terminal_would_act_on_and_reads_back_the_same() {
        let value = serde_json::json!({"k\u{202e}": "caf\u{e9} \u{1b}\u{7f}\u{9b}2J\\\u{2066}\u{2028}"});
        let line = super::json_line(&value).unwrap();
        assert_eq!(line.trim_end(), r#"{"k\u202e":"café \u001b\u007f\u009b2J\\\u2066\u2028"}"#);
        assert_eq!(serde_json::from_str::<serde_json::Value>(&line).unwrap(), value);
    }
}
