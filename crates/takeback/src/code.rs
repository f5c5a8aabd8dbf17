//! The limit on a cell's code, which every way of running one shares.

use anyhow::ensure;

const MAX_CODE_BYTES: usize = 4 << 20;

pub(crate) fn check_size(code: &str) -> anyhow::Result<()> {
    let limit = MAX_CODE_BYTES >> 20;
    ensure!(
        code.len() <= MAX_CODE_BYTES,
        "The code is over the limit of {limit} MB. Send large data with upload_file."
    );
    Ok(())
}
