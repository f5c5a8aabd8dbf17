//! The store, through its public interface and on real files.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use takeback_store::{
    Contents, Digest, Draft, Error, Holder, LIFETIME, Name, Room, Saves, Store, Summary,
};
use tempfile::TempDir;

const PIECE_BYTES: usize = 10_000;

fn open() -> (TempDir, Store, Saves) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let saves = store.saves(None);
    (folder, store, saves)
}

fn name(text: &str) -> Name {
    Name::new(text).unwrap()
}

fn piece(byte: u8) -> (Digest, Vec<u8>) {
    let bytes = vec![byte; PIECE_BYTES];
    (blake3::hash(&bytes).into(), bytes)
}

/// Does as a guest does. Each byte stands for a piece that is full of it.
fn draft(saves: &Saves, pieces: &[u8]) -> Draft {
    let draft = saves.begin(Room::ANY).unwrap();
    for (digest, bytes) in pieces.iter().copied().map(piece) {
        if !draft.missing(&[digest]).unwrap().is_empty() {
            draft.put(digest, &bytes).unwrap();
        }
    }
    draft
}

fn commit(draft: &Draft, text: &str, root: u8) {
    let contents = Contents { root: piece(root).0, ..Contents::default() };
    let summary = draft.commit(&name(text), Summary::default(), contents).unwrap();
    // No two saves of a test may be equally old.
    while SystemTime::now() <= summary.time() + Duration::from_millis(1) {
        std::thread::yield_now();
    }
}

fn save(saves: &Saves, text: &str, pieces: &[u8]) {
    commit(&draft(saves, pieces), text, pieces[0]);
}

fn read(saves: &Saves, text: &str) -> Result<Vec<u8>, Error> {
    let reading = saves.open(&name(text))?;
    let first_bytes = reading.manifest.pieces.iter().map(|digest| Ok(reading.get(digest)?[0]));
    let mut pieces = first_bytes.collect::<Result<Vec<_>, Error>>()?;
    pieces.sort_unstable();
    Ok(pieces)
}

fn names(saves: &Saves) -> Vec<String> {
    saves.list().unwrap().iter().map(|save| save.name.to_string()).collect()
}

fn walk(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect();
    paths.sort();
    let inner: Vec<_> = paths.iter().filter(|path| path.is_dir()).flat_map(|it| walk(it)).collect();
    [paths, inner].concat()
}

fn files(folder: &TempDir, extension: &str) -> Vec<PathBuf> {
    let has_it = |path: &PathBuf| path.extension().is_some_and(|its| its == extension);
    walk(folder.path()).into_iter().filter(has_it).collect()
}

fn pieces_on_disk(folder: &TempDir) -> usize {
    files(folder, "pack").iter().map(|it| fs::read(it).unwrap().len() / PIECE_BYTES).sum()
}

fn tidy(store: &Store, budget_in_pieces: Option<usize>) -> bool {
    let budget = budget_in_pieces.map(|pieces| (pieces * PIECE_BYTES) as u64);
    store.tidy(budget, SystemTime::now()).unwrap()
}

#[test]
fn saves_share_pieces_within_a_grant_and_never_across() {
    let (folder, store, saves) = open();
    save(&saves, "a", &[1, 2, 3]);
    save(&saves, "b", &[1, 2, 4]);
    assert_eq!((pieces_on_disk(&folder), names(&saves)), (4, vec!["b".into(), "a".into()]));
    assert_eq!(saves.summary(&name("b")).unwrap().bytes, 3 * PIECE_BYTES as u64);
    assert!(matches!(saves.open(&name("b")).unwrap().get(&piece(3).0), Err(Error::Guest(_))));

    let other = store.saves(Some("local"));
    assert!(names(&other).is_empty() && matches!(read(&other, "a"), Err(Error::NotFound)));
    assert_eq!(other.begin(Room::ANY).unwrap().missing(&[piece(1).0]).unwrap().len(), 1);
}

#[test]
fn a_guest_is_not_believed() {
    let (_folder, _store, saves) = open();
    let draft = saves.begin(Room::ANY).unwrap();
    assert!(matches!(draft.put(piece(1).0, &piece(2).1), Err(Error::Guest(_))));
    let contents = Contents { root: piece(1).0, ..Contents::default() };
    assert!(matches!(draft.commit(&name("a"), Summary::default(), contents), Err(Error::Guest(_))));
    assert!(names(&saves).is_empty());
}

#[test]
fn a_name_is_never_a_path_and_only_the_owner_can_read() {
    let (folder, _store, saves) = open();
    let longest = "/".repeat(80);
    let all = ["..", "../../x", "/etc/passwd", "a.save", "A", "a", "%61", "é 猫", &longest];
    all.iter().for_each(|text| save(&saves, text, &[1]));
    assert!(names(&saves).iter().rev().eq(all));
    assert!(files(&folder, "save").iter().all(|it| it.parent().unwrap().ends_with("local/saves")));
    for path in walk(folder.path()) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
    for text in ["", " ", "a\nb", "a\0", &"x".repeat(81)] {
        assert!(Name::new(text).is_err(), "{text:?}");
    }
}

#[test]
fn each_step_at_which_a_save_can_be_killed_leaves_the_previous_one_whole() {
    let (folder, store, saves) = open();
    save(&saves, "a", &[1, 2]);
    let previous = fs::read(saves.path(&name("a"))).unwrap();

    // While pieces arrive. A kill runs no destructor, so the partial file stays.
    let killed = draft(&saves, &[1, 3]);
    let partial = &files(&folder, "partial")[0];
    fs::copy(partial, partial.with_file_name("left.partial")).unwrap();
    drop(killed);
    assert_eq!(read(&saves, "a").unwrap(), [1, 2]);

    // When the pack has its name, and the manifest has not.
    save(&saves, "a", &[1, 4]);
    fs::rename(saves.path(&name("a")), saves.path(&name("a")).with_extension("partial")).unwrap();
    fs::write(saves.path(&name("a")), previous).unwrap();
    assert_eq!(read(&saves, "a").unwrap(), [1, 2]);

    assert!(tidy(&store, None) && files(&folder, "partial").is_empty());
    assert_eq!((pieces_on_disk(&folder), read(&saves, "a").unwrap()), (2, vec![1, 2]));
}

#[test]
fn no_change_to_any_byte_of_a_manifest_goes_unnoticed() {
    let (folder, store, saves) = open();
    save(&saves, "a", &[1, 2]);
    let path = saves.path(&name("a"));
    let whole = fs::read(&path).unwrap();
    for at in 0..whole.len() {
        let mut changed = whole.clone();
        changed[at] ^= 1;
        for bytes in [&changed[..], &whole[..at]] {
            fs::write(&path, bytes).unwrap();
            assert!(matches!(read(&saves, "a"), Err(Error::Damaged(_))), "byte {at}");
        }
    }
    // Its pieces stay, so that a copy of the manifest can mend it.
    assert!(tidy(&store, None) && pieces_on_disk(&folder) == 2);
    fs::write(&path, "takeback saved session 2\n").unwrap();
    assert!(matches!(read(&saves, "a"), Err(Error::LaterVersion(2))));
    assert!(tidy(&store, None));
    fs::write(&path, whole).unwrap();
    assert_eq!(read(&saves, "a").unwrap(), [1, 2]);
}

#[test]
fn a_damaged_piece_is_named_and_no_new_save_builds_on_it() {
    let (folder, _store, saves) = open();
    save(&saves, "a", &[1, 2]);
    let pack = &files(&folder, "pack")[0];
    let mut bytes = fs::read(pack).unwrap();
    fs::write(pack, &bytes[..bytes.len() - 1]).unwrap();
    assert!(read(&saves, "a").unwrap_err().to_string().contains("is cut off"));
    assert!(saves.collect().unwrap() && pack.exists());

    bytes[100] ^= 1;
    fs::write(pack, bytes).unwrap();
    let saves = Store::open(folder.path()).unwrap().saves(None);
    assert!(read(&saves, "a").unwrap_err().to_string().contains("does not match its hash"));
    let saves = Store::open(folder.path()).unwrap().saves(None);
    save(&saves, "b", &[1, 2]);
    assert!(saves.collect().unwrap());
    assert_eq!([read(&saves, "a").unwrap(), read(&saves, "b").unwrap()], [[1, 2], [1, 2]]);
    assert_eq!(pieces_on_disk(&folder), 2);
}

#[test]
fn nothing_is_collected_under_a_save_or_a_resume() {
    let (folder, store, saves) = open();
    save(&saves, "a", &[1, 2]);
    let (reading, saving) = (saves.open(&name("a")).unwrap(), draft(&saves, &[1, 3]));
    saves.delete(&name("a")).unwrap();
    assert!(!tidy(&store, None));
    assert_eq!(reading.get(&piece(2).0).unwrap(), piece(2).1);
    drop(reading);
    assert!(!saves.collect().unwrap());
    commit(&saving, "b", 1);
    drop(saving);
    assert!(saves.collect().unwrap());
    assert_eq!((pieces_on_disk(&folder), read(&saves, "b").unwrap()), (2, vec![1, 3]));
}

#[test]
fn servers_save_and_resume_while_another_collects() {
    let (folder, store, saves) = open();
    let is_done = AtomicBool::new(false);
    let work = |text: &str, step: u8| {
        let saves = Store::open(folder.path()).unwrap().saves(None);
        for round in 0..15 {
            let pieces = [round * step % 7, 10 + round % 3];
            save(&saves, text, &pieces);
            assert_eq!(read(&saves, text).unwrap(), pieces);
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                store.collect().unwrap();
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        let ended =
            [scope.spawn(|| work("a", 2)), scope.spawn(|| work("b", 3))].map(|it| it.join());
        is_done.store(true, Ordering::Relaxed);
        assert!(ended.iter().all(Result::is_ok));
    });
    assert!(saves.collect().unwrap());
    assert_eq!(pieces_on_disk(&folder), 2);
}

#[test]
fn automatic_saves_give_way_oldest_first_and_named_ones_never_do() {
    let (folder, store, saves) = open();
    let other = store.saves(Some("other"));
    save(&saves, "named", &[1, 2, 3, 4, 5, 6, 7, 8]);
    save(&other, "auto-1", &[10, 11]);
    save(&saves, "auto-2", &[1, 2, 12, 13]);
    save(&saves, "auto-3", &[1, 2, 14, 15]);
    assert!(tidy(&store, Some(7)) && names(&other) == ["auto-1"]);
    assert!(tidy(&store, Some(5)) && names(&other).is_empty());
    assert_eq!(names(&saves), ["auto-3", "auto-2", "named"]);
    assert_eq!(pieces_on_disk(&folder), 12);

    let in_a_week = SystemTime::now() + LIFETIME;
    assert!(store.tidy(None, in_a_week - Duration::from_secs(3600)).unwrap());
    assert_eq!(names(&saves).len(), 3);
    assert!(store.tidy(None, in_a_week).unwrap());
    assert_eq!((names(&saves), pieces_on_disk(&folder)), (vec!["named".into()], 8));
}

#[test]
fn a_save_stops_at_its_budget_and_at_the_reserve() {
    let (folder, _store, saves) = open();
    let draft = saves.begin(Room { max_bytes: 15_000, reserve_bytes: 1 }).unwrap();
    draft.put(piece(1).0, &piece(1).1).unwrap();
    assert!(matches!(draft.put(piece(2).0, &piece(2).1), Err(Error::OverBudget)));
    drop(draft);
    let no_room = saves.begin(Room { reserve_bytes: u64::MAX, ..Room::ANY });
    assert!(matches!(no_room, Err(Error::LowOnDisk(_))) && files(&folder, "partial").is_empty());
}

#[test]
fn a_claim_names_its_holder_and_a_server_shows_that_it_is_stopping() {
    let (_folder, store, saves) = open();
    let [first, second] = ["first", "second"].map(|id| Holder::this_process(id.into()));
    let claim = saves.claim(&name("a"), &first).unwrap();
    assert_eq!(saves.claim(&name("a"), &second).unwrap().err(), Some(first));
    drop(claim);
    assert!(saves.claim(&name("a"), &second).unwrap().is_ok());

    let servers = store.servers();
    let (serving, running) = (servers.serving("x").unwrap(), servers.running("x").unwrap());
    assert!(tidy(&store, None) && servers.stopping().is_empty());
    drop(serving);
    assert_eq!(servers.stopping(), ["x"]);
    drop(running);
    assert!(servers.stopping().is_empty());
}

/// The files in `version_1` are never to be written again.
#[test]
fn version_1_opens() {
    let (folder, _store, saves) = open();
    drop(saves.begin(Room::ANY).unwrap());
    fs::write(saves.path(&name("First")), include_bytes!("version_1/manifest")).unwrap();
    let pack = folder.path().join("v1/local/packs/000000000001-0.pack");
    fs::write(pack, include_bytes!("version_1/pack")).unwrap();
    assert!(folder.path().join("v1/local/saves/%46irst.save").exists());

    let reading = saves.open(&name("First")).unwrap();
    let (summary, contents) = (&reading.manifest.summary, &reading.manifest.contents);
    assert_eq!(summary.time_as_text(), "2026-12-31T08:00:00Z");
    assert_eq!((&summary.variables[..], &summary.branches[..]), (&["x".into()][..], &[1][..]));
    assert_eq!(contents.cells, ["x = 1"]);
    assert_eq!(reading.get(&contents.root).unwrap(), b"the root");
}
