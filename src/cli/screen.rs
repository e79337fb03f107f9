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

/// The terminal's height, if there is one.
pub fn height() -> Option<usize> {
    terminal_size::terminal_size_of(std::io::stdout()).map(|(_, height)| usize::from(height.0))
}

/// Clears the terminal, and shows as much of `text` as it has lines for.
pub fn redraw(text: &str) -> anyhow::Result<()> {
    let lines = height().unwrap_or(usize::MAX).saturating_sub(1);
    // Past anstream, which would strip it under NO_COLOR.
    std::io::Write::write_all(&mut std::io::stdout(), b"\x1b[H\x1b[2J")?;
    Ok(super::print_update(&text.split_inclusive('\n').take(lines).collect::<String>())?)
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

/// "a, b and 3 more".
pub fn first_few(names: &[String], most: usize) -> String {
    if names.len() <= most {
        return names.join(", ");
    }
    format!("{} and {} more", names[..most].join(", "), names.len() - most)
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

/// A row for `table_of_names`. A cell may have several lines.
pub struct Row {
    pub cells: Vec<String>,
    /// A remark for the line below the row, or nothing.
    pub note: String,
}

impl Row {
    pub fn heading(titles: &[&str]) -> Self {
        let cell = |title: &&str| if title.trim().is_empty() { title.to_string() } else { paint(BOLD, title) };
        Self { cells: titles.iter().map(cell).collect(), note: String::new() }
    }
}

/// A table that fits `width` and cuts nothing. The column `names` gets the room that the others leave. A name that is
/// too long for it has its line to itself, and the rest of its row goes on the next.
pub fn table_of_names(rows: &[Row], names: usize, width: usize) -> String {
    const GAP: usize = 2;
    let lengths = |column: usize| rows.iter().flat_map(move |row| row.cells[column].lines().map(length));
    let mut widths: Vec<usize> = (0..rows[0].cells.len()).map(|column| lengths(column).max().unwrap_or(0)).collect();
    let others = widths.iter().map(|width| width + GAP).sum::<usize>() - widths[names] - GAP;
    widths[names] = widths[names].min(width.saturating_sub(others));
    let join = |cells: &[&str]| {
        let padded: String = cells.iter().zip(&widths).map(|(cell, width)| pad(cell, width + GAP)).collect();
        padded.trim_end().to_owned() + "\n"
    };
    let indent = " ".repeat(widths[..names].iter().map(|width| width + GAP).sum::<usize>() + GAP);

    let mut text = String::new();
    for row in rows {
        let mut cells: Vec<&str> = row.cells.iter().map(String::as_str).collect();
        if length(cells[names]) > widths[names] {
            text += &join(&cells[..=names]);
            cells[..=names].fill("");
        }
        let line_count = cells.iter().map(|cell| cell.lines().count()).max().unwrap_or(0);
        for index in 0..line_count {
            text += &join(&cells.iter().map(|cell| cell.lines().nth(index).unwrap_or("")).collect::<Vec<_>>());
        }
        if !row.note.is_empty() {
            text += &wrap(&indent, &row.note, width);
        }
    }
    text
}

/// `None` if either time is 0, which stands for an unknown one.
pub fn ago(now: u64, then: u64) -> Option<String> {
    (now != 0 && then != 0).then(|| format!("{} ago", duration(now.saturating_sub(then))))
}

pub fn duration(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}
