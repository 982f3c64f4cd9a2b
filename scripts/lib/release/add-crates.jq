# Adds to a CycloneDX document the crates in $crates, whose lines `cargo tree --format '{p}|{l}'` has printed.
.components += (
  $crates
  | split("\n")
  | map(capture("^(?<name>\\S+) v(?<version>[^ |]+)[^|]*\\|(?<license>.*?)( \\(\\*\\))?$"))
  | unique
  | map("pkg:cargo/\(.name)@\(.version | @uri)" as $purl | {
      "bom-ref": $purl,
      type: "library",
      name,
      version,
      $purl,
      # Older crates write MIT/Apache-2.0.
      licenses: [{expression: (.license | gsub(" */ *"; " OR "))}]
    })
)
