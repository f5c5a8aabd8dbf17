//! The notebook toolset's flags, which every call carries.

use clap::Args;

#[derive(Args, Clone)]
#[group(id = "notebook-flags")]
pub(crate) struct Flags {
    /// The notebook to open or create. With --jupyter-url, its path on that server. Default: notebook.ipynb in the workspace.
    #[arg(long, value_name = "PATH", help_heading = "Notebook")]
    pub notebook: Option<String>,
    /// Work live on this Jupyter server's notebook, and run code on that notebook's own kernel. The token is read from JUPYTER_TOKEN.
    #[arg(long, value_name = "URL", help_heading = "Notebook")]
    pub jupyter_url: Option<String>,
}

impl Flags {
    pub(crate) fn are_given(&self) -> bool {
        self.notebook.is_some() || self.jupyter_url.is_some()
    }
}
