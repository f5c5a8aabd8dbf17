//! RE2's syntax, for the `regex` crate. The two mostly agree; this mends where they do not.

use regex::{Regex, RegexBuilder};

pub(crate) fn compile(pattern: &str) -> Result<Regex, String> {
    RegexBuilder::new(&translate(pattern)).size_limit(1 << 20).build().map_err(|error| {
        // The lines above the last draw the translated pattern, which the user never wrote.
        let text = error.to_string();
        text.lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned()
    })
}

fn translate(pattern: &str) -> String {
    let mut translated = String::new();
    let mut rest = pattern;
    let mut in_class = false;
    while let Some(first) = rest.chars().next() {
        let through = |end: &str| rest.find(end).map_or(rest.len(), |place| place + end.len());
        let second = rest[first.len_utf8()..].chars().next();
        let (length, replacement) = match (first, second) {
            ('\\', Some('Q')) => {
                let length = through(r"\E");
                let quoted = &rest[2..length];
                (length, Some(regex::escape(quoted.strip_suffix(r"\E").unwrap_or(quoted))))
            }
            ('\\', Some('p' | 'P' | 'x')) if rest[2..].starts_with('{') => (through("}"), None),
            ('\\', Some(letter)) => (1 + letter.len_utf8(), escape(letter).map(str::to_owned)),
            ('[', Some(':')) if in_class => (through(":]"), None),
            // Inside a class these are set operators to `regex`, and plain characters to RE2.
            ('[' | '&' | '~', _) if in_class => (1, Some(format!(r"\{first}"))),
            ('[', _) => {
                in_class = true;
                let opening = ["[^]", "[]"].into_iter().find(|opening| rest.starts_with(opening));
                (opening.map_or(1, str::len), None)
            }
            (']', _) => {
                in_class = false;
                (1, None)
            }
            ('{', _) if !starts_repetition(rest) => (1, Some(r"\{".to_owned())),
            _ => (first.len_utf8(), None),
        };
        translated.push_str(replacement.as_deref().unwrap_or(&rest[..length]));
        rest = &rest[length..];
    }
    translated
}

/// RE2's classes and word boundary know only ASCII, and `\<` is no boundary there.
fn escape(letter: char) -> Option<&'static str> {
    Some(match letter {
        'd' => "[0-9]",
        'D' => "[^0-9]",
        'w' => "[0-9A-Za-z_]",
        'W' => "[^0-9A-Za-z_]",
        's' => r"[\t\n\f\r ]",
        'S' => r"[^\t\n\f\r ]",
        'b' => r"(?-u:\b)",
        'B' => r"(?-u:\B)",
        '<' => "<",
        '>' => ">",
        _ => return None,
    })
}

fn starts_repetition(text: &str) -> bool {
    let after =
        text[1..].trim_start_matches(|letter: char| letter.is_ascii_digit() || letter == ',');
    text[1..].starts_with(|letter: char| letter.is_ascii_digit()) && after.starts_with('}')
}

#[cfg(test)]
mod tests {
    #[test]
    fn patterns_mean_what_they_mean_to_re2() {
        for (pattern, text, matches) in [
            (r"^\d+$", "٣", false),
            (r"^[\w-]+$", "a-b", true),
            (r"^\w+$", "é", false),
            (r"\brm\b", "érm", true),
            (r"\<b\>", "a b c", false),
            (r"\Q.*\E$", "a.*", true),
            (r"\Q.*", "ab", false),
            (r"^${HOME}|{x}", "{x}", true),
            (r"^a{2,3}$", "aaa", true),
            (r"[;&&|[]", "&", true),
            (r"[]&]&[[:digit:]]", "]&1", true),
            (r"(?i)^\p{Greek}\x{41}$", "Ωa", true),
        ] {
            assert_eq!(super::compile(pattern).unwrap().is_match(text), matches, "{pattern}");
        }
    }
}
