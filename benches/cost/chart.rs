//! A bar chart as SVG.

pub struct Bar {
    pub label: String,
    pub value: f64,
    /// The value as it is printed.
    pub words: String,
    pub is_ours: bool,
}

/// Writes the file that `COREPIN_BENCH_CHART` names, if it names one.
pub fn write(title: &str, bars: &[Bar]) {
    let Some(path) = std::env::var_os("COREPIN_BENCH_CHART") else { return };
    let longest = bars.iter().map(|bar| bar.value).fold(0.0, f64::max);
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"860\" height=\"{}\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n<text x=\"10\" y=\"22\" font-weight=\"bold\">{title}</text>\n",
        46 + 26 * bars.len()
    );
    for (index, Bar { label, value, words, is_ours }) in bars.iter().enumerate() {
        let (y, width) = (38 + 26 * index, value / longest * 390.0);
        let colour = if *is_ours { "#2b6cb0" } else { "#999" };
        svg += &format!(
            "<text x=\"10\" y=\"{0}\">{label}</text><rect x=\"270\" y=\"{y}\" width=\"{width:.0}\" height=\"18\" fill=\"{colour}\"/>\
             <text x=\"{1:.0}\" y=\"{0}\">{words}</text>\n",
            y + 14,
            width + 276.0
        );
    }
    std::fs::write(path, svg + "</svg>\n").unwrap();
}
