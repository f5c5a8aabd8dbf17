//! Arguments that take one of a few words, in any letter case.

use anyhow::anyhow;

pub(super) fn choose<T: Copy>(
    argument: &str,
    given: &str,
    choices: &[(&str, T)],
) -> anyhow::Result<T> {
    let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(given.trim()));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let words: Vec<&str> = choices.iter().map(|&(word, _)| word).collect();
        anyhow!("Unknown {argument} '{given:.200}'. Use: {}", words.join(", "))
    })
}

pub(super) fn choose_word<const COUNT: usize>(
    argument: &str,
    given: &str,
    words: [&'static str; COUNT],
) -> anyhow::Result<&'static str> {
    choose(argument, given, &words.map(|word| (word, word)))
}
