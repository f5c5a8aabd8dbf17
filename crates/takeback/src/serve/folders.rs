//! `/directories/{relpath}`: a folder as a `.tar.gz`, as in ipybox.
//!
//! An archive waits in a file with no name, so that it is whole and judged before any of it is used.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Component, Path};
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{AppendHeaders, IntoResponse, Response};
use flate2::Compression;
use flate2::write::{GzDecoder, GzEncoder};
use futures::TryStreamExt;
use serde_json::{Value, json};
use takeback_sandbox::DataFolder;
use takeback_session::{Download, Reason, Session};
use takeback_wire::{CHUNK_BYTES, list};
use tar::EntryType;
use tokio::io::{AsyncReadExt, AsyncSeekExt};
use tokio::task::block_in_place;
use tokio_util::io::ReaderStream;

use super::body::{Blocks, Limit};
use super::refusal::Refusal;
use super::transfer::{Transfer, attachment, percent_encode};

const MAX_FILES: usize = 100_000;
const MAX_HEADER_BYTES: u64 = 256 << 20;

pub(super) async fn download(transfer: Transfer) -> Result<Response, Refusal> {
    let Transfer { dispatcher, relpath, handle, limit } = &transfer;
    // The policy judges each name, so the names come first. A failure waits for its verdict.
    let listing = async {
        let session = dispatcher.sessions.find(handle, Arc::new(|_| ())).await?;
        let names = session.in_background().list_files(relpath, MAX_FILES + 1).await?;
        check_names(names)
    };
    let listed = listing.await;
    let names = listed.clone().unwrap_or_default();
    let send = |session: Session| async move {
        let mut archive = tar::Builder::new(GzEncoder::new(spool()?, Compression::fast()));
        let (mut left_out, mut total) = (Vec::new(), 0u64);
        for name in listed? {
            let download = match session.download(&join(relpath, &name), 0, None).await {
                Err(error) if error.reason().is_some_and(is_no_file) => {
                    left_out.push(percent_encode(&format!("{name:.100}")));
                    continue;
                }
                download => download?,
            };
            total = total.saturating_add(download.info.size);
            limit.check(total)?;
            append(&mut archive, &name, download).await?;
        }
        let finish = || {
            let mut file = archive.into_inner()?.finish()?;
            let size = file.stream_position()?;
            file.rewind().map(|()| (tokio::fs::File::from_std(file), size))
        };
        let (file, size) = block_in_place(finish).map_err(Refusal::internal)?;
        let body = Body::from_stream(ReaderStream::with_capacity(file, CHUNK_BYTES));
        let name = Path::new(relpath).file_name().and_then(|name| name.to_str()).unwrap_or("app");
        let response = attachment(&format!("{name}.tar.gz"), "application/x-gzip", size, body);
        let header = (!left_out.is_empty()).then(|| ("takeback-left-out", list(&left_out, ", ")));
        Ok((AppendHeaders(header), response).into_response())
    };
    dispatcher.transfer("download_file", relpath, Some(&names), handle, send).await
}

pub(super) async fn upload(
    transfer: Transfer,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Value>, Refusal> {
    let Transfer { dispatcher, relpath, handle, limit } = &transfer;
    let file = decompress(transfer.read(&headers, body)?, limit).await?;
    let Index { names, spans, left_out } =
        block_in_place(|| index(&file)).map_err(not_an_archive)?;
    let names = &check_names(names)?;
    let receive = |session: Session| async move {
        let mut file = tokio::fs::File::from_std(file);
        let mut answer = json!({"relpath": relpath, "files": names.len(), "left_out": left_out});
        for (done, (name, (start, size))) in names.iter().zip(spans).enumerate() {
            file.seek(SeekFrom::Start(start)).await.map_err(Refusal::internal)?;
            let uploaded = session.upload(&join(relpath, name), (&mut file).take(size)).await;
            let uploaded = uploaded.map_err(|error| {
                let message =
                    format!("{error}\nWritten before it: {done} of {} files.", names.len());
                Refusal::new(Refusal::from(error).status, message)
            })?;
            if let Some(copy) = uploaded.set_aside {
                answer["set_aside"][name] = copy.to_string_lossy().into();
            }
        }
        Ok(Json(answer))
    };
    dispatcher.transfer("upload_file", relpath, Some(names), handle, receive).await
}

/// The regular files of an archive, with the start and size of each, and its other members.
#[derive(Default)]
struct Index {
    names: Vec<String>,
    spans: Vec<(u64, u64)>,
    left_out: Vec<String>,
}

/// Reads no more than so many bytes, since `tar` takes a name of any length into memory.
struct Metered<'a>(&'a File, u64);

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.checked_sub(length as u64);
        self.1 = left.ok_or_else(|| io::Error::other("its headers are too large"))?;
        Ok(length)
    }
}

impl Seek for Metered<'_> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.0.seek(position)
    }
}

fn index(mut file: &File) -> io::Result<Index> {
    file.rewind()?;
    let (mut index, length) = (Index::default(), file.metadata()?.len());
    for entry in tar::Archive::new(Metered(file, MAX_HEADER_BYTES)).entries_with_seek()? {
        let entry = entry?;
        let name = String::from_utf8(entry.path_bytes().into()).map_err(io::Error::other)?;
        let (start, size) = (entry.raw_file_position(), entry.size());
        match entry.header().entry_type() {
            EntryType::Directory | EntryType::XGlobalHeader => {}
            EntryType::Regular if size > length.saturating_sub(start) => {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            EntryType::Regular => {
                index.names.push(name);
                index.spans.push((start, size));
            }
            _ => index.left_out.push(name),
        }
    }
    Ok(index)
}

async fn decompress(mut blocks: Blocks, limit: &Limit) -> Result<File, Refusal> {
    let mut decoder = GzDecoder::new(spool()?);
    while let Some(block) = blocks.try_next().await? {
        let mut rest = &block[..];
        while !rest.is_empty() {
            match block_in_place(|| decoder.write(rest)).map_err(not_an_archive)? {
                // BSD tar pads what it writes to a pipe.
                0 if rest.iter().all(|byte| *byte == 0) => break,
                0 => return Err(not_an_archive(io::Error::other("more follows its end"))),
                length => rest = &rest[length..],
            }
            limit.check(decoder.get_mut().stream_position().map_err(Refusal::internal)?)?;
        }
    }
    decoder.finish().map_err(not_an_archive)
}

async fn append(
    archive: &mut tar::Builder<impl Write>,
    name: &str,
    mut download: Download,
) -> Result<(), Refusal> {
    let (mut header, size) = (tar::Header::new_gnu(), download.info.size);
    header.set_size(size);
    header.set_mode(0o644);
    header
        .set_mtime(u64::try_from(download.info.modified_nanoseconds / 1_000_000_000).unwrap_or(0));
    // `tar` can only pull content from a blocking reader, so it is given the header alone.
    archive.append_data(&mut header, name, io::empty()).map_err(Refusal::internal)?;
    while let Some(bytes) = download.next().await? {
        block_in_place(|| archive.get_mut().write_all(&bytes)).map_err(Refusal::internal)?;
    }
    let padding = vec![0; (size.wrapping_neg() % 512) as usize];
    archive.get_mut().write_all(&padding).map_err(Refusal::internal)
}

/// Neither a sender nor a sandbox is trusted to keep its names inside the folder.
fn check_names(names: Vec<String>) -> Result<Vec<String>, Refusal> {
    if names.len() > MAX_FILES {
        let message = format!("The folder is over the limit of {MAX_FILES} files.");
        return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    let stays = |part: Component<'_>| matches!(part, Component::Normal(_) | Component::CurDir);
    match names.iter().find(|name| name.len() > 4096 || !Path::new(name).components().all(stays)) {
        Some(name) => {
            Err(Refusal::bad_request(format!("'{name:.200}' is no path inside the folder.")))
        }
        None => Ok(names),
    }
}

/// A pipe, a symlink that leads to no file in `/app`, or a file that has just gone.
fn is_no_file(reason: Reason) -> bool {
    matches!(reason, Reason::NotAFile | Reason::OutsideWorkspace | Reason::FileNotFound)
}

fn join(folder: &str, name: &str) -> String {
    Path::new(folder).join(name).display().to_string()
}

/// Not in `/tmp`, which is often memory.
fn spool() -> Result<File, Refusal> {
    let folder = DataFolder::open().map_err(Refusal::internal)?;
    tempfile::tempfile_in(folder.path()).map_err(Refusal::internal)
}

fn not_an_archive(error: io::Error) -> Refusal {
    Refusal::bad_request(format!(
        "Cannot unpack the body as a .tar.gz, so nothing was written: {error}."
    ))
}
