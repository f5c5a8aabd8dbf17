//! The file that `takeback build --dependencies` takes.

use std::path::Path;

use anyhow::{Context, bail, ensure};

/// Reads requirements, either one to a line, or quoted and with commas between, as ipybox has them.
pub fn read_dependencies(path: &Path) -> anyhow::Result<Vec<String>> {
    takeback_shared::text::read(path)
        .map_err(anyhow::Error::from)
        .and_then(|text| parse(&text))
        .with_context(|| format!("cannot read dependencies from '{}'", path.display()))
}

fn parse(text: &str) -> anyhow::Result<Vec<String>> {
    let mut requirements = Vec::new();
    for (line, number) in text.lines().zip(1..) {
        requirements.extend(on_line(line.trim()).with_context(|| format!("line {number}"))?);
    }
    Ok(requirements)
}

fn on_line(mut line: &str) -> anyhow::Result<Vec<String>> {
    let mut found = Vec::new();
    while !line.is_empty() && !line.starts_with('#') {
        let (requirement, rest) = match line.chars().next() {
            Some(quote @ ('"' | '\'')) => match line[1..].split_once(quote) {
                Some(parts) => parts,
                None => bail!("the opening {quote} is never closed"),
            },
            _ => {
                let comment = [" #", "\t#"].into_iter().filter_map(|mark| line.find(mark)).min();
                (line[..comment.unwrap_or(line.len())].trim_end().trim_end_matches(','), "")
            }
        };
        ensure!(
            !requirement.starts_with('-') && !requirement.ends_with('\\'),
            "'{requirement}' is not a requirement; pip's options do not work here"
        );
        found.push(requirement.trim().to_owned());
        line = rest.trim_start_matches([',', ' ', '\t']);
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn both_forms_give_the_same_list() {
        let expected = ["pandas>=2.2,<3", "six; os_name == 'posix'"];
        let plain = "# data\npandas>=2.2,<3  # tables\n\nsix; os_name == 'posix'";
        assert_eq!(parse(plain).unwrap(), expected);
        assert_eq!(parse("\"pandas>=2.2,<3\",\n\"six; os_name == 'posix'\"\n").unwrap(), expected);
        assert_eq!(parse("\"pandas>=2.2,<3\", \"six; os_name == 'posix'\",").unwrap(), expected);
    }

    #[test]
    fn an_option_is_refused_with_its_line() {
        assert!(format!("{:#}", parse("six\n-r more.txt").unwrap_err()).starts_with("line 2: '-r"));
    }
}
