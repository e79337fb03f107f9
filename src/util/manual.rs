//! For the tests that keep the generated parts of `docs/reference` current.

use std::fs;
use std::path::Path;

/// Checks the table that the page has under this name. With `COREPIN_GENERATE` set, it writes the table there.
pub fn assert_table(page: &str, name: &str, headings: &[&str], rows: &[Vec<String>]) {
    let mut table = format!("| {} |\n|{}\n", headings.join(" | "), "---|".repeat(headings.len()));
    for row in rows {
        table += &format!("| {} |\n", row.join(" | ").replace('\n', " "));
    }
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/reference").join(page);
    let text = fs::read_to_string(&file).unwrap();
    let (start, end) = (format!("<!-- hack/generate: {name} -->\n"), "<!-- end -->");
    let (before, rest) = text.split_once(&start).unwrap();
    let (present, after) = rest.split_once(end).unwrap();
    if std::env::var_os("COREPIN_GENERATE").is_some() {
        fs::write(&file, [before, &start, &table, end, after].concat()).unwrap();
    } else {
        assert_eq!(present, table, "{page} is out of date; run hack/generate");
    }
}
