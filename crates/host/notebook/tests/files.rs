//! Notebook files on the host, with other programs and sandboxed code at work beside us.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use takeback_notebook::{
    Cell, CellType, Change, Error, HostFile, MAX_NOTEBOOK_BYTES, Notebook, NotebookFile, Result,
    Store,
};

async fn open(workspace: &Path, name: &str) -> Result<NotebookFile> {
    NotebookFile::open(Box::new(HostFile::new(&workspace.join(name), &[workspace.into()])?)).await
}

fn append(source: &str) -> [Change; 1] {
    [Change::Insert { index: usize::MAX, cell: Cell::new(CellType::Code, source) }]
}

fn sources(path: &Path) -> Vec<String> {
    let notebook = Notebook::parse(&fs::read(path).unwrap(), None).unwrap();
    notebook.cells().map(|cell| cell.source().to_owned()).collect()
}

#[tokio::test]
async fn an_edit_in_place_of_the_same_size_is_kept() {
    let workspace = tempfile::tempdir().unwrap();
    let path = workspace.path().join("deep/a.ipynb");
    let mut file = open(workspace.path(), "deep/a.ipynb").await.unwrap();
    for round in 1..=20 {
        file.apply(&append("ours")).await.unwrap();
        fs::write(&path, fs::read_to_string(&path).unwrap().replace("ours", "hers")).unwrap();
        file.save().await.unwrap();
        assert_eq!(sources(&path), vec!["hers"; round]);
    }
    assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
}

#[tokio::test]
async fn a_file_that_changed_during_the_save_is_not_replaced() {
    let workspace = tempfile::tempdir().unwrap();
    let path = workspace.path().join("a.ipynb");
    let store = HostFile::new(&path, &[]).unwrap();
    let stamp = store.replace(vec!["ours".into()], None).await.unwrap();
    fs::write(&path, "hers").unwrap();
    assert_eq!(store.replace(vec!["late".into()], stamp).await.unwrap(), None);
    assert_eq!(fs::read_to_string(&path).unwrap(), "hers");
}

#[tokio::test]
async fn a_file_damaged_meanwhile_is_left_until_it_is_mended() {
    let workspace = tempfile::tempdir().unwrap();
    let path = workspace.path().join("a.ipynb");
    let mut file = open(workspace.path(), "a.ipynb").await.unwrap();
    let good = fs::read(&path).unwrap();
    for damaged in [&good[..20], b""] {
        fs::write(&path, damaged).unwrap();
        let error = file.apply(&append("lost")).await.unwrap_err();
        assert!(error.to_string().contains("cut short"), "{error}");
        assert_eq!(fs::read(&path).unwrap(), damaged);
    }
    fs::write(&path, good).unwrap();
    file.apply(&append("kept")).await.unwrap();
    assert_eq!(sources(&path), ["kept"]);
}

#[tokio::test]
async fn cells_without_ids_are_found_again_after_an_outside_edit() {
    let workspace = tempfile::tempdir().unwrap();
    let path = workspace.path().join("a.ipynb");
    let write = |sources: &[&str]| {
        let cells: Vec<_> = sources
            .iter()
            .map(|source| serde_json::json!({"cell_type": "raw", "source": source}))
            .collect();
        fs::write(
            &path,
            serde_json::json!({"cells": cells, "nbformat": 4, "nbformat_minor": 2}).to_string(),
        )
        .unwrap();
    };
    write(&["a", "b"]);
    let mut file = open(workspace.path(), "a.ipynb").await.unwrap();
    let id = file.current().await.unwrap().cells().nth(1).unwrap().id().to_owned();
    write(&["new", "a", "b"]);
    let edit = [Change::Source { id, expected: "b".into(), source: "edited".into() }];
    file.apply(&edit).await.unwrap();
    assert_eq!(sources(&path), ["new", "a", "edited"]);
    write(&["new", "a", "hers"]);
    assert!(matches!(file.apply(&edit).await, Err(Error::CellEdited(2))));
    assert!(!fs::read_to_string(&path).unwrap().contains("\"id\""));
}

#[tokio::test]
async fn links_in_the_workspace_are_never_followed() {
    let (workspace, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let private = outside.path().join("a.ipynb");
    open(outside.path(), "a.ipynb").await.unwrap().apply(&append("private")).await.unwrap();
    let mut file = open(workspace.path(), "a.ipynb").await.unwrap();
    let mut nested = open(workspace.path(), "folder/a.ipynb").await.unwrap();

    fs::remove_file(workspace.path().join("a.ipynb")).unwrap();
    symlink(&private, workspace.path().join("a.ipynb")).unwrap();
    fs::remove_dir_all(workspace.path().join("folder")).unwrap();
    symlink(outside.path(), workspace.path().join("folder")).unwrap();

    for file in [&mut file, &mut nested] {
        assert!(matches!(file.current().await, Err(Error::Symlink(_))));
        assert!(matches!(file.apply(&append("x")).await, Err(Error::Symlink(_))));
    }
    for name in ["a.ipynb", "folder/a.ipynb", "folder/new.ipynb"] {
        assert!(matches!(open(workspace.path(), name).await, Err(Error::Symlink(_))));
    }
    assert_eq!(sources(&private), ["private"]);
}

#[tokio::test]
async fn a_persons_own_link_and_file_mode_are_kept() {
    let home = tempfile::tempdir().unwrap();
    let (real, link) = (home.path().join("real.ipynb"), home.path().join("link.ipynb"));
    fs::write(&real, "").unwrap();
    fs::set_permissions(&real, PermissionsExt::from_mode(0o640)).unwrap();
    symlink("real.ipynb", &link).unwrap();
    let mut file = NotebookFile::open(Box::new(HostFile::new(&link, &[]).unwrap())).await.unwrap();
    file.apply(&append("x")).await.unwrap();
    assert!(link.is_symlink());
    assert_eq!(fs::metadata(&real).unwrap().permissions().mode() & 0o777, 0o640);

    fs::set_permissions(&real, PermissionsExt::from_mode(0o440)).unwrap();
    assert!(file.apply(&append("y")).await.unwrap_err().to_string().contains("read-only"));
    assert_eq!(file.current().await.unwrap().cells().len(), 1);
    assert_eq!(sources(&real), ["x"]);
}

#[tokio::test]
async fn a_pipe_or_a_huge_file_is_refused_at_once() {
    let workspace = tempfile::tempdir().unwrap();
    let made =
        std::process::Command::new("mkfifo").arg(workspace.path().join("pipe.ipynb")).status();
    assert!(made.unwrap().success());
    let error = open(workspace.path(), "pipe.ipynb").await.err().unwrap();
    assert!(error.to_string().contains("not a regular file"), "{error}");

    fs::File::create(workspace.path().join("huge.ipynb"))
        .unwrap()
        .set_len(MAX_NOTEBOOK_BYTES + 1)
        .unwrap();
    assert!(matches!(open(workspace.path(), "huge.ipynb").await, Err(Error::TooLarge { .. })));
}
