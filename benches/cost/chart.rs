//! A bar chart as SVG.

/// `bars` are labels and milliseconds.
pub fn bars(title: &str, bars: &[(String, f64)]) -> String {
    let longest = bars.iter().map(|(_, value)| *value).fold(0.0, f64::max);
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"680\" height=\"{}\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n<text x=\"10\" y=\"22\" font-weight=\"bold\">{title}</text>\n",
        46 + 26 * bars.len()
    );
    for (index, (label, value)) in bars.iter().enumerate() {
        let (y, width) = (38 + 26 * index, value / longest * 410.0);
        let colour = if label.starts_with("none") { "#999" } else { "#2b6cb0" };
        svg += &format!(
            "<text x=\"10\" y=\"{0}\">{label}</text><rect x=\"190\" y=\"{y}\" width=\"{width:.0}\" height=\"18\" fill=\"{colour}\"/>\
             <text x=\"{1:.0}\" y=\"{0}\">{value:.0} ms</text>\n",
            y + 14,
            width + 196.0
        );
    }
    svg + "</svg>\n"
}
