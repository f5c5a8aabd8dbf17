//! Sizes and times, as flags take them.

use std::time::Duration;

/// Reads a size such as `512M`, `4G` or `1.5GiB`. The units are powers of 1024.
pub(crate) fn size(text: &str) -> Result<u64, String> {
    let upper = text.trim().to_ascii_uppercase();
    let bare = upper.strip_suffix('B').unwrap_or(&upper);
    let bare = bare.strip_suffix('I').unwrap_or(bare);
    let unit =
        "KMGT".chars().zip(1..).find_map(|(unit, power)| Some((bare.strip_suffix(unit)?, power)));
    let (number, power) = unit.unwrap_or((bare, 0));
    match number.trim().parse::<f64>().map(|number| number * 1024f64.powi(power)) {
        Ok(bytes) if (0.0..1e18).contains(&bytes) => Ok(bytes as u64),
        _ => Err("expected a size such as 512M or 4G".to_owned()),
    }
}

/// Reads a time such as `90s`, `30m` or `7d`. A bare number is seconds.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit {
        "ms" => 0.001,
        "" | "s" | "sec" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        "d" => 86_400.0,
        _ => f64::NAN,
    };
    match number.trim().parse::<f64>().map(|number| number * unit) {
        Ok(seconds) if (0.0..1e9).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected a time such as 90s, 30m or 12h".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_usual_spellings() {
        for (text, bytes) in
            [("512M", 512 << 20), ("4g", 4 << 30), ("1.5GiB", 3 << 29), ("2 kb", 2048), ("7", 7)]
        {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in ["", "G", "-1G", "lots", "nan", "inf", "1X"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_take_the_usual_spellings() {
        for (text, seconds) in [("90", 90), ("30m", 1800), ("1.5H", 5400), ("2 min", 120), ("0", 0)]
        {
            assert_eq!(duration(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        for text in ["", "m", "-1s", "soon", "1y", "inf", "1h30m"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
