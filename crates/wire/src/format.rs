//! Lists and sizes, as replies give them.

/// Joins items, and counts those past the first twenty.
pub fn list(items: &[impl AsRef<str>], separator: &str) -> String {
    const MAX_ITEMS: usize = 20;
    let shown: Vec<&str> = items.iter().take(MAX_ITEMS).map(AsRef::as_ref).collect();
    match items.len() {
        0 => "none".to_owned(),
        1..=MAX_ITEMS => shown.join(separator),
        all => format!("{}{separator}and {} more", shown.join(separator), all - MAX_ITEMS),
    }
}

/// A size as `--memory` takes it, such as `512M` or `1.5G`.
pub fn size(bytes: u64) -> String {
    let (amount, unit) = match bytes {
        ..0x10_0000 => (bytes as f64 / 1024.0, 'K'),
        0x10_0000..0x4000_0000 => (bytes as f64 / f64::from(1 << 20), 'M'),
        _ => (bytes as f64 / f64::from(1 << 30), 'G'),
    };
    format!("{}{unit}", (amount * 10.0).round() / 10.0)
}
