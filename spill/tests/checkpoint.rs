//! What a checkpoint saved comes back whole or not at all, from this version and from earlier ones.

use std::path::{Path, PathBuf};

use tidemill_spill::checkpoint::{Checkpoint, Entry, Written};
use tidemill_spill::{Account, Budget, Buffer, ChunkId, ChunkRef, Content};

const KIND: u64 = 7;
const KEYS: [u128; 3] = [1, 2, u128::MAX];

fn bytes_of(key: u128) -> Vec<u8> {
    format!("the chunk of task {key}. ").repeat(key as u8 as usize % 7).into()
}

fn account() -> Account {
    Budget::new(16 << 20).account(1)
}

fn save(dir: &Path) {
    let (folder, account) = (Checkpoint::open(dir).unwrap().folder(KIND), account());
    for (task, key) in (0..).zip(KEYS) {
        let bytes = bytes_of(key);
        let lease = account.lease("test", Buffer::footprint(bytes.len())).unwrap();
        let mut buffer = Buffer::new(lease, bytes.len()).unwrap();
        buffer.copy_from_slice(&bytes);
        let chunk = ChunkRef::new(ChunkId { task, ..ChunkId::default() }, Content::Bytes(buffer));
        let (lasting, written) = (task == 0, Written::default());
        let chunks = vec![folder.write(task, &chunk, lasting).unwrap()];
        folder.enter(Entry { key, lasting, chunks, written }).unwrap();
    }
    folder.note(5, b"noted".into()).unwrap();
}

/// How many tasks come back. Each that does must be right.
fn whole(dir: &Path) -> usize {
    let (folder, account) = (Checkpoint::open(dir).unwrap().folder(KIND), account());
    let is_whole = |&(port, key): &(u32, u128)| {
        let Some(restored) = folder.restore(key, &account).filter(|own| own.verify(&|| true))
        else {
            return false;
        };
        let pinned = restored.chunks[0].pin(|bytes| account.lease("pin", bytes)).unwrap();
        assert_eq!((pinned.bytes(), restored.entry.chunks[0].port), (&bytes_of(key)[..], port));
        true
    };
    (0..).zip(KEYS).filter(is_whole).count()
}

fn files(dir: &Path) -> Vec<PathBuf> {
    let paths = dir.read_dir().unwrap().map(|found| found.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn copy(from: &Path) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for file in files(from) {
        let to = dir.path().join(file.strip_prefix(from).unwrap());
        std::fs::create_dir_all(to.parent().unwrap()).unwrap();
        std::fs::copy(file, to).unwrap();
    }
    dir
}

/// A new version's fixture is what `save` writes then. Those of earlier versions never change.
#[test]
fn a_checkpoint_of_each_version_opens_whole() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/checkpoints");
    for version in 1..=1 {
        let dir = copy(&fixtures.join(format!("version-{version}")));
        assert_eq!(whole(dir.path()), KEYS.len());
        let folder = Checkpoint::open(dir.path()).unwrap().folder(KIND);
        assert_eq!(folder.note(5, Vec::new()).unwrap(), b"noted");
    }
}

#[test]
fn damage_anywhere_loses_tasks_and_never_changes_one() {
    let (good, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    save(good.path());
    let mut losses = 0;
    for _ in 0..600 {
        let dir = copy(good.path());
        let mut all = files(dir.path());
        all.sort();
        let file = random.choice(all).unwrap();
        let mut bytes = std::fs::read(&file).unwrap();
        let at = random.usize(..bytes.len().min(400));
        match random.u8(..8) {
            0 => bytes.clear(),
            1 | 2 => bytes.truncate(at),
            3 => bytes[at..].fill(0),
            _ => bytes[at] ^= 1 << random.u8(..8),
        }
        std::fs::write(file, bytes).unwrap();
        losses += usize::from(whole(dir.path()) < KEYS.len());
        save(dir.path());
        assert_eq!(whole(dir.path()), KEYS.len());
    }
    assert!(losses > 200, "{losses}");
}

#[test]
fn a_later_version_is_refused_and_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    save(dir.path());
    let start = b"TIDECKPT\x02\0\0\0";
    let later = [&start[..], &crc32fast::hash(start).to_le_bytes(), b"unknown"].concat();
    std::fs::write(dir.path().join("tidemill.checkpoint"), &later).unwrap();
    let error = Checkpoint::open(dir.path()).unwrap_err().to_string();
    assert!(error.contains("format version 2"), "{error}");
    assert_eq!(std::fs::read(dir.path().join("tidemill.checkpoint")).unwrap(), later);
}
