//! Kubernetes resource quantities: `2`, `"2"`, `2.0`, `2000m`, `1Gi`, `1e3`.

use serde_json::Value;

/// In thousandths, rounded up as Kubernetes does.
pub fn millis(quantity: &Value) -> Option<u64> {
    match quantity {
        Value::String(text) => parse_millis(text),
        Value::Number(number) => parse_millis(&number.to_string()),
        _ => None,
    }
}

pub fn parse_millis(text: &str) -> Option<u64> {
    let text = text.trim().trim_start_matches('+');
    let (number, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix).map(|index| index as i32);
    let (twos, tens) = if let Some(index) = position(&["Ki", "Mi", "Gi", "Ti", "Pi"]) {
        (10 * (index + 1), 0)
    } else if let Some(index) = position(&["n", "u", "m", "", "k", "M", "G", "T", "P"]) {
        (0, 3 * (index - 3))
    } else {
        (0, i32::from(suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?))
    };
    let tens = tens + 3 - i32::try_from(fraction.len()).ok()?;
    let (scaled, power) = (digits.checked_mul(1 << twos)?, 10u128.checked_pow(tens.unsigned_abs())?);
    u64::try_from(if tens >= 0 { scaled.checked_mul(power)? } else { scaled.div_ceil(power) }).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_spelling_of_two_cpus_is_two() {
        for two in [
            json!(2),
            json!("2"),
            json!(2.0),
            json!("2000m"),
            json!("2.000"),
            json!("0.002k"),
            json!("2e0"),
            json!("+2"),
        ] {
            assert_eq!(millis(&two), Some(2000), "{two}");
        }
        assert_eq!(parse_millis(".5"), Some(500));
        assert_eq!(parse_millis("0.0001"), Some(1));
        assert_eq!(parse_millis("1Gi"), Some(1000 << 30));
    }

    #[test]
    fn nonsense_is_no_quantity() {
        for text in ["", "m", "-1", "1,5", "2 cores", "1.2.3", "1e99", "2GB"] {
            assert_eq!(parse_millis(text), None, "{text}");
        }
    }
}
