use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::Url;

use crate::{Error, Result};

/// Colons stay literal: with them encoded, the server silently opens another, empty room.
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b':').remove(b'.').remove(b'-').remove(b'_');

/// A Jupyter server's URL, in any form that people copy from its log or their browser.
#[derive(Clone, PartialEq, Eq)]
pub struct Address {
    /// Ends with a slash, and holds no secret.
    pub(super) base: Url,
    pub(super) token: Option<String>,
    /// The notebook that the URL shows, if any.
    pub notebook: Option<String>,
}

impl Address {
    /// A token in the URL is used when `token` is missing.
    pub fn parse(url: &str, token: Option<&str>) -> Result<Self> {
        let url = url.trim();
        let url = if url.contains("://") { url.into() } else { format!("http://{url}") };
        let mut base = Url::parse(&url).map_err(|error| Error::Url(error.to_string()))?;
        if !matches!(base.scheme(), "http" | "https") {
            return Err(Error::Url(format!("its scheme is {}", base.scheme())));
        }
        if !base.username().is_empty() || base.password().is_some() {
            return Err(Error::Url(
                "it holds a user or password, where JUPYTER_TOKEN is needed".into(),
            ));
        }
        let in_url =
            base.query_pairs().find(|(key, _)| key == "token").map(|(_, token)| token.into());
        let token =
            token.map(str::trim).filter(|token| !token.is_empty()).map(Into::into).or(in_url);

        let path = base.path().to_owned();
        let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        let (prefix, page) = segments.split_at(page_start(&segments));
        let file = match page {
            ["lab" | "doc", "workspaces", _, "tree", file @ ..]
            | ["lab" | "doc", "tree", file @ ..]
            | ["notebooks" | "tree", file @ ..] => file.join("/"),
            _ => String::new(),
        };
        let file = percent_decode_str(&file).decode_utf8_lossy();
        let notebook = file.ends_with(".ipynb").then(|| file.trim_start_matches("RTC:").to_owned());

        base.set_path(&prefix.iter().map(|segment| format!("{segment}/")).collect::<String>());
        base.set_query(None);
        base.set_fragment(None);
        Ok(Self { base, token, notebook })
    }

    pub(super) fn url(&self, route: &str) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("{}{}", self.base.path(), utf8_percent_encode(route, ESCAPED)));
        url
    }

    pub(super) fn host(&self) -> &str {
        self.base.host_str().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub(super) fn is_loopback(&self) -> bool {
        let host = self.host();
        host == "localhost"
            || host.parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
    }
}

impl std::fmt::Debug for Address {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(self.base.as_str())
    }
}

/// Where the server's own prefix ends and the front end's route starts.
fn page_start(segments: &[&str]) -> usize {
    let is_page = |index: &usize| {
        let is_hub_user = *index > 0 && segments[index - 1] == "user";
        let rest = &segments[*index..];
        !is_hub_user
            && match rest {
                ["lab" | "tree"] | ["lab" | "doc", "tree" | "workspaces", ..] => true,
                ["notebooks" | "tree", .., file] => {
                    file.ends_with(".ipynb") && !rest.contains(&"lab")
                }
                _ => false,
            }
    };
    (0..segments.len()).find(is_page).unwrap_or(segments.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_as_people_copy_them() {
        for (url, base, notebook) in [
            ("localhost:8888", "http://localhost:8888/", None),
            ("http://h/lab?token=t#x", "http://h/", None),
            ("http://h/lab/tree/a%20b/c.ipynb", "http://h/", Some("a b/c.ipynb")),
            ("http://h/lab/workspaces/auto-x/tree/RTC%3Ac.ipynb", "http://h/", Some("c.ipynb")),
            ("https://h/user/lab/notebooks/c.ipynb", "https://h/user/lab/", Some("c.ipynb")),
            ("https://h/notebooks/me/lab/tree/c.ipynb", "https://h/notebooks/me/", Some("c.ipynb")),
            ("https://h/notebooks/me", "https://h/notebooks/me/", None),
        ] {
            let address = Address::parse(url, None).unwrap();
            assert_eq!((address.base.as_str(), address.notebook.as_deref()), (base, notebook));
        }
    }

    #[test]
    fn the_token_is_taken_out_of_the_url() {
        let token = |given| Address::parse("http://h/?token=url", given).unwrap().token;
        assert_eq!(token(Some("given\n")).unwrap(), "given");
        assert_eq!(token(Some("")).unwrap(), "url");
    }

    #[test]
    fn a_file_name_stays_a_file_name() {
        let url = Address::parse("http://h/x/", None).unwrap().url("api/contents/a b?#%:\\.ipynb");
        assert_eq!(url.as_str(), "http://h/x/api/contents/a%20b%3F%23%25:%5C.ipynb");
    }
}
