//! Styles, wrapping and tables for a terminal.

use anstyle::{AnsiColor, Style};

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const WARN: Style = AnsiColor::Yellow.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

pub fn paint(style: Style, text: impl std::fmt::Display) -> String {
    format!("{style}{text}{style:#}")
}

/// The terminal's width, or `COLUMNS`, or 80.
pub fn width() -> usize {
    let of_terminal = terminal_size::terminal_size_of(std::io::stdout()).map(|(width, _)| usize::from(width.0));
    of_terminal.or_else(|| std::env::var("COLUMNS").ok()?.parse().ok()).unwrap_or(80).clamp(60, 200)
}

/// The columns that `text` takes, styles aside.
pub fn length(text: &str) -> usize {
    anstream::adapter::strip_str(text).map(|piece| piece.chars().count()).sum()
}

pub fn pad(text: &str, columns: usize) -> String {
    format!("{text}{}", " ".repeat(columns.saturating_sub(length(text))))
}

/// Cuts the middle out of plain text: the ends of a pod's name tell the most.
pub fn shorten(text: &str, columns: usize) -> String {
    let chars: Vec<char> = text.chars().collect();
    if chars.len() <= columns {
        return text.to_owned();
    }
    let (head, tail) = (columns.saturating_sub(1) / 2, columns / 2);
    chars[..head].iter().chain(&['~']).chain(&chars[chars.len() - tail..]).collect()
}

/// Lays `pieces` out after `label`, and goes on below the first piece when a line is full.
pub fn flow<S: AsRef<str>>(label: &str, pieces: impl IntoIterator<Item = S>, gap: &str, width: usize) -> String {
    let indent = length(label);
    let (mut text, mut column) = (label.to_owned(), indent);
    for piece in pieces {
        let piece = piece.as_ref();
        if column > indent && column + gap.len() + length(piece) > width {
            text += &format!("\n{:indent$}", "");
            column = indent;
        } else if column > indent {
            text += gap;
            column += gap.len();
        }
        text += piece;
        column += length(piece);
    }
    text + "\n"
}

/// Wraps `text` after `label`. A long CPU list breaks at its commas.
pub fn wrap(label: &str, text: &str, width: usize) -> String {
    let room = width.saturating_sub(length(label));
    let mut words: Vec<String> = Vec::new();
    for word in text.split(' ') {
        words.push(String::new());
        for part in word.split_inclusive(',') {
            match words.last_mut() {
                Some(last) if last.is_empty() || length(last) + length(part) <= room => *last += part,
                _ => words.push(part.to_owned()),
            }
        }
    }
    flow(label, words, " ", width)
}

/// The first row is the heading.
pub fn table(rows: &[Vec<String>]) -> String {
    let widths: Vec<usize> =
        (0..rows[0].len()).map(|column| rows.iter().map(|row| length(&row[column])).max().unwrap_or(0)).collect();
    let line = |(index, row): (usize, &Vec<String>)| {
        let cells: Vec<String> = row.iter().zip(&widths).map(|(cell, width)| pad(cell, *width)).collect();
        let line = cells.join("  ").trim_end().to_owned();
        (if index == 0 { paint(BOLD, line) } else { line }) + "\n"
    };
    rows.iter().enumerate().map(line).collect()
}

pub fn ago(now: u64, then: u64) -> String {
    match now.saturating_sub(then) {
        seconds @ ..120 => format!("{seconds}s ago"),
        seconds @ ..7200 => format!("{}m ago", seconds / 60),
        seconds @ ..172_800 => format!("{}h ago", seconds / 3600),
        seconds => format!("{}d ago", seconds / 86_400),
    }
}
