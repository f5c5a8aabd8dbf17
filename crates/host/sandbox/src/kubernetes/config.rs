//! Where the API server is and who we are to it: a kubeconfig, or the pod's service account.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;
use url::Url;

use super::token::{Plugin, Source};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub(super) struct Config {
    pub server: Url,
    pub namespace: String,
    /// PEM. Without it, the system's roots are trusted.
    pub authority: Option<Vec<u8>>,
    pub is_unverified: bool,
    pub proxy: Option<String>,
    /// A certificate and its key, as PEM.
    pub identity: Option<Vec<u8>>,
    pub token: Source,
    /// Every file that may hold a credential.
    pub files: Vec<PathBuf>,
}

impl Config {
    /// Looks where `kubectl` does.
    pub(super) fn find() -> anyhow::Result<Self> {
        let mut files: Vec<PathBuf> = match std::env::var_os("KUBECONFIG") {
            Some(list) if !list.is_empty() => std::env::split_paths(&list).collect(),
            _ => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
        };
        files.retain(|file| file.is_file());
        if files.is_empty() {
            return Self::in_cluster();
        }
        let documents: Vec<_> = files
            .iter()
            .map(|file| Ok((std::path::absolute(file)?, read_document(file)?)))
            .collect::<anyhow::Result<_>>()?;
        Self::from_documents(&documents)
            .with_context(|| format!("cannot use the kubeconfig '{}'", files[0].display()))
    }

    fn in_cluster() -> anyhow::Result<Self> {
        let [Ok(host), Ok(port)] =
            ["KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"].map(std::env::var)
        else {
            bail!("found no cluster: set KUBECONFIG to a kubeconfig file, or run in a pod");
        };
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let folder = Path::new(SERVICE_ACCOUNT);
        let read = |name: &str| {
            std::fs::read_to_string(folder.join(name))
                .context("this pod has no service account token; set automountServiceAccountToken")
        };
        Ok(Self {
            server: format!("https://{host}:{port}").parse()?,
            namespace: read("namespace")?.trim().to_owned(),
            authority: Some(read("ca.crt")?.into_bytes()),
            is_unverified: false,
            proxy: None,
            identity: None,
            token: Source::File(folder.join("token")),
            files: vec![folder.to_owned()],
        })
    }

    /// Of entries with the same name, the earliest file's counts.
    fn from_documents(documents: &[(PathBuf, Value)]) -> anyhow::Result<Self> {
        let find = |kind: &str, name: &str| {
            let found = documents.iter().find_map(|(file, document)| {
                let mut entries = document[format!("{kind}s")].as_array()?.iter();
                Some(Entry { file, fields: &entries.find(|entry| entry["name"] == name)?[kind] })
            });
            found.with_context(|| format!("it has no {kind} named '{name}'"))
        };
        let current = documents
            .iter()
            .find_map(|(file, fields)| Entry { file, fields }.text("current-context"))
            .context("it has no current context; run `kubectl config use-context`")?;
        let context = find("context", current)?;
        let cluster = find("cluster", context.text("cluster").unwrap_or_default())?;
        let nobody = Entry { file: context.file, fields: &Value::Null };
        let user = context.text("user").map_or(Ok(nobody), |name| find("user", name))?;
        ensure!(cluster.text("tls-server-name").is_none(), "tls-server-name is not supported");
        for field in ["auth-provider", "username", "as"] {
            ensure!(
                user.fields[field].is_null(),
                "'{field}' is not supported; use a token, a client certificate or an exec plugin"
            );
        }

        let server = cluster.text("server").context("its cluster has no server")?;
        let server = Url::parse(server)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()))
            .with_context(|| format!("the server '{server}' is not an https:// address"))?;
        let identity = user.pem("client-certificate")?.zip(user.pem("client-key")?);
        let token = match (user.path("tokenFile"), user.text("token"), &user.fields["exec"]) {
            (Some(file), _, _) => Source::File(file),
            (_, Some(token), _) => Source::Fixed(token.to_owned()),
            (_, _, Value::Null) => Source::None,
            (_, _, exec) => Source::Plugin(Plugin::new(exec, user.file, cluster.fields)?),
        };
        let files = documents.iter().map(|(file, _)| file.clone());
        Ok(Self {
            server,
            namespace: context.text("namespace").unwrap_or("default").to_owned(),
            authority: cluster.pem("certificate-authority")?,
            is_unverified: cluster.fields["insecure-skip-tls-verify"] == true,
            proxy: cluster.text("proxy-url").map(str::to_owned),
            identity: identity.map(|(certificate, key)| [certificate, key].join(&b'\n')),
            token,
            files: files.chain(user.path("tokenFile")).chain(user.path("client-key")).collect(),
        })
    }
}

/// Reads YAML or JSON.
pub(super) fn read_document(file: &Path) -> anyhow::Result<Value> {
    let parse = |text: String| {
        Ok(serde_json::from_str(&text).or_else(|_| serde_norway::from_str::<Value>(&text))?)
    };
    let document: anyhow::Result<Value> =
        takeback_shared::text::read(file).map_err(Into::into).and_then(parse);
    document.with_context(|| format!("cannot read '{}'", file.display()))
}

/// A cluster, user or context, with the file that its paths are relative to.
struct Entry<'a> {
    file: &'a Path,
    fields: &'a Value,
}

impl<'a> Entry<'a> {
    fn text(&self, field: &str) -> Option<&'a str> {
        self.fields[field].as_str().filter(|text| !text.is_empty())
    }

    fn path(&self, field: &str) -> Option<PathBuf> {
        Some(self.file.parent()?.join(self.text(field)?))
    }

    fn pem(&self, field: &str) -> anyhow::Result<Option<Vec<u8>>> {
        if let Some(data) = self.text(&format!("{field}-data")) {
            let bytes = STANDARD.decode(data.split_whitespace().collect::<String>());
            return bytes.ok().map(Some).with_context(|| format!("{field}-data is not base64"));
        }
        let read = |path: PathBuf| {
            std::fs::read(&path).with_context(|| format!("cannot read '{}'", path.display()))
        };
        self.path(field).map(read).transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WHOLE: &str = "
current-context: work
contexts:
- {name: work, context: {cluster: big, user: me, namespace: agents}}
clusters:
- name: big
  cluster: {server: 'https://big.example/prefix', certificate-authority-data: UEVN}
users:
- {name: me, user: {tokenFile: token}}
";

    fn read(texts: &[&str]) -> anyhow::Result<Config> {
        let document = |text: &&str| ("/kube/config".into(), serde_norway::from_str(text).unwrap());
        Config::from_documents(&texts.iter().map(document).collect::<Vec<_>>())
    }

    #[test]
    fn the_current_context_names_the_rest() {
        let config = read(&[WHOLE]).unwrap();
        assert_eq!(config.server.as_str(), "https://big.example/prefix");
        assert_eq!(config.namespace, "agents");
        assert_eq!(config.authority.unwrap(), b"PEM");
        assert_eq!(config.files, ["/kube/config", "/kube/token"].map(PathBuf::from));
    }

    #[test]
    fn an_earlier_file_wins() {
        let config = read(&["users: [{name: me, user: {token: first}}]", WHOLE]).unwrap();
        assert!(matches!(config.token, Source::Fixed(token) if token == "first"));
    }

    #[test]
    fn a_bad_file_names_its_fault() {
        for (text, fault) in [
            ("[1, 2]", "no current context"),
            (&WHOLE.replace("name: big", "name: small"), "no cluster named 'big'"),
            (&WHOLE.replace("UEVN", "'%%'"), "not base64"),
            (&WHOLE.replace("https://", ""), "not an https://"),
            (&WHOLE.replace("tokenFile", "as"), "'as' is not supported"),
        ] {
            let error = read(&[text]).err().unwrap().to_string();
            assert!(error.contains(fault), "{error}");
        }
    }
}
