use crate::MAX_NOTEBOOK_BYTES;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message names the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{path} cannot be read as a notebook: {reason}. The file was left as it is.")]
    Damaged { path: String, reason: String },
    #[error(
        "{path} would be {size} bytes, over the limit of {} MiB for a notebook. The file was left as it is. Clear some outputs, or split the notebook.",
        MAX_NOTEBOOK_BYTES >> 20
    )]
    TooLarge { path: String, size: u64 },
    #[error("Cannot {action} {path}: {cause}.")]
    Io { action: &'static str, path: String, cause: std::io::Error },
    #[error(
        "{0} is a symbolic link in a folder that cells can write, so it is not followed. Use the real file's path, or remove the link."
    )]
    Symlink(String),
    #[error("{0} keeps being changed by another program, so it was not saved. Try again.")]
    Contended(String),
    #[error("Index {index} is out of range: {}.", valid_indexes(*count))]
    Index { index: i64, count: usize },
    #[error(
        "Position {position} is out of range: valid positions are 0 to {last}, or -1 for the end."
    )]
    Position { position: i64, last: usize },
    #[error("Someone else removed cell {0} from the notebook meanwhile.")]
    CellGone(String),
    #[error(
        "Someone else has changed the notebook, and the cell that was at index {index} is now at index {now}. Nothing was changed. Use that index, or list the cells again with get_cells_info."
    )]
    CellMoved { index: i64, now: usize },
    #[error(
        "The cell that was at index {0} is no longer in the notebook. Nothing was changed. List the cells again with get_cells_info."
    )]
    CellRemoved(i64),
    #[error(
        "Someone else has edited the cell at index {0} since you last saw it. Nothing was changed. Read it with get_cells_info, then try again."
    )]
    CellEdited(usize),
    #[error(
        "Someone else has changed the notebook, and you have not seen what is now at index {0}. Nothing was changed. Read it with get_cells_info, then try again."
    )]
    CellUnseen(i64),

    #[error("The Jupyter URL is not valid: {0}. It should look like http://localhost:8888.")]
    Url(String),
    #[error("Cannot reach the Jupyter server at {url}: {cause}. Check that it is running.")]
    Unreachable { url: String, cause: String },
    #[error(
        "The Jupyter server at {0} refused the token. Set JUPYTER_TOKEN to the token that `jupyter server list` shows."
    )]
    Token(String),
    #[error(
        "{0} does not answer as a Jupyter server. Use the URL that `jupyter server list` shows."
    )]
    NotJupyter(String),
    #[error(
        "The Jupyter server at {0} has no real-time collaboration. Run `pip install jupyter-collaboration` in its environment, and restart it."
    )]
    NoCollaboration(String),
    #[error(
        "The certificate of the Jupyter server at {url} is not trusted ({cause}). Set SSL_CERT_FILE to a file that holds it or its issuer. A self-signed one must name the host and must not be a CA: make it with `openssl req -x509 -addext basicConstraints=CA:FALSE -addext subjectAltName={name}`."
    )]
    Certificate { url: String, cause: String, name: String },
    #[error(
        "This Jupyter server does not save on request, which needs jupyter-server-ydoc 2.1 or later. It has every change, and saves by itself after a short delay. Run `pip install --upgrade jupyter-collaboration` in its environment, and restart it."
    )]
    NoSaveOnRequest,
    #[error("The Jupyter server could not {action}: {reason}.")]
    Refused { action: String, reason: String },
    #[error("The connection to the Jupyter server was lost: {0}. Try again.")]
    Dropped(String),

    #[error(
        "The notebook's kernel was still starting, or busy with another cell, after {0} s, so nothing was run. Wait, or interrupt it in JupyterLab."
    )]
    KernelBusy(u64),

    #[error("Cannot start the kernel: {0}.")]
    Kernel(String),
}

fn valid_indexes(count: usize) -> String {
    match count {
        0 => "the notebook has no cells".into(),
        _ => format!("valid indexes are 0 to {}", count - 1),
    }
}
