//! Chunks come back from disk as they went, and the disk comes back too.

use std::any::Any;
use std::io::Write;

use tidemill_spill::{
    Account, Budget, Buffer, ChunkId, ChunkRef, Content, Error, Need, Pinned, Store, Value, codec,
};

fn insert(store: &Store, account: &Account, task: u32, bytes: &[u8], need: Need) -> ChunkRef {
    let lease = account.lease("test", Buffer::footprint(bytes.len())).unwrap();
    let mut buffer = Buffer::new(lease, bytes.len()).unwrap();
    buffer.copy_from_slice(bytes);
    store.insert(ChunkId { task, ..ChunkId::default() }, Content::Bytes(buffer), need)
}

fn pin(chunk: &ChunkRef, account: &Account) -> Pinned {
    chunk.pin(|bytes| account.lease("pin", bytes)).unwrap()
}

#[test]
fn any_range_of_any_chunk_reads_back_and_all_is_refunded() {
    let (budget, store) = (Budget::new(64 << 20), Store::new(None, None));
    let account = budget.account(1);
    let mut random = fastrand::Rng::with_seed(1);
    let mut chunks = Vec::new();
    for (task, len) in (0..).zip([0, 1, 63, 4096, 16_383, 16_384, 16_385, 700_001, 3 << 20]) {
        let bytes: Vec<u8> = (0..len).map(|_| random.u8(..)).collect();
        let chunk = insert(&store, &account, task, &bytes, Need::Later);
        store.spill(&chunk).unwrap();
        chunks.push((chunk, bytes));
    }
    random.shuffle(&mut chunks);
    for (chunk, bytes) in chunks {
        assert!(!chunk.is_resident());
        let whole = pin(&chunk, &account);
        assert_eq!(whole.bytes(), bytes);
        assert_eq!(whole.bytes().as_ptr() as usize % 16, 0);
        for _ in 0..20 {
            let start = random.usize(..=bytes.len());
            let range = start..random.usize(start..=bytes.len());
            let part = chunk.pin_range(range.clone(), |n| account.lease("pin", n)).unwrap();
            assert_eq!(part.bytes(), &bytes[range]);
        }
    }
    assert_eq!((budget.leased(), store.usage().bytes), (0, 0));
}

#[test]
#[cfg(target_os = "linux")]
fn released_chunks_give_disk_back_while_their_segment_lives() {
    let (account, store) = (Budget::new(64 << 20).account(1), Store::new(None, None));
    let spilled = |task| {
        let chunk = insert(&store, &account, task, &[task as u8; 1000], Need::Later);
        store.spill(&chunk).unwrap();
        chunk
    };
    let mut chunks: Vec<_> = (0..1000).map(spilled).collect();
    let kept = chunks.swap_remove(500);
    fastrand::Rng::with_seed(2).shuffle(&mut chunks);
    drop(chunks);
    assert!(store.usage().bytes <= 3 * 4096, "{:?}", store.usage());
    assert_eq!(pin(&kept, &account).bytes(), [500u32 as u8; 1000]);
}

#[test]
fn those_needed_last_go_first_and_pinned_ones_stay() {
    let (account, store) = (Budget::new(1 << 20).account(1), Store::new(None, None));
    let needs = [Need::Soon, Need::Later, Need::Soon, Need::Later];
    let chunks: Vec<_> =
        (0..).zip(needs).map(|(n, need)| insert(&store, &account, n, &[0; 999], need)).collect();
    let order = |need| store.victims(need).map(|chunk| chunk.id().task).collect::<Vec<_>>();
    assert_eq!(order(Need::Later), [3, 1]);
    assert_eq!(order(Need::Soon), [3, 1, 0, 2]);

    let _pinned = pin(&chunks[3], &account);
    assert_eq!(store.spill(&chunks[3]).unwrap(), 0);
    assert_eq!(store.usage().written_bytes, 0);
}

#[test]
fn a_value_spills_through_bincode() {
    fn encode(value: &dyn Any, out: &mut dyn Write) -> tidemill_spill::Result<()> {
        codec::encode_into(value.downcast_ref::<Vec<String>>().unwrap(), out)
    }
    let (account, store) = (Budget::new(8 << 20).account(1), Store::new(None, None));
    let words: Vec<String> = (0..50_000).map(|n| n.to_string()).collect();
    let lease = account.lease("words", 2 << 20).unwrap();
    let value = Value { value: Box::new(words.clone()), encoder: Some(encode), lease };
    let chunk = tidemill_spill::ChunkRef::new(ChunkId::default(), Content::Value(value));
    store.spill(&chunk).unwrap();
    assert_eq!(codec::decode::<Vec<String>>(pin(&chunk, &account).bytes()).unwrap(), words);
}

#[test]
fn a_chunk_that_does_not_fit_on_disk_stays_whole_in_memory() {
    let (account, store) = (Budget::new(8 << 20).account(1), Store::new(None, Some(1 << 20)));
    let large = insert(&store, &account, 0, &vec![5; 2 << 20], Need::Later);
    assert!(matches!(store.spill(&large), Err(Error::DiskLimit { .. })));
    assert_eq!(pin(&large, &account).bytes(), vec![5; 2 << 20]);
    assert_eq!(store.usage().bytes, 0);

    let small = insert(&store, &account, 1, &[6; 5000], Need::Later);
    store.spill(&small).unwrap();
    assert_eq!(pin(&small, &account).bytes(), [6; 5000]);
}
