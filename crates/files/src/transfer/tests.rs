use std::{
    fs,
    os::unix::{fs::MetadataExt, net::UnixStream},
    sync::atomic::{AtomicU64, Ordering},
};

use super::*;

fn connected<T>(
    send: impl FnOnce(&mut UnixStream) -> io::Result<()> + Send,
    take: impl FnOnce(&mut Offer<'_, UnixStream>, &Manifest) -> io::Result<T>,
) -> io::Result<T> {
    let (mut one, mut other) = UnixStream::pair().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || send(&mut one));
        receive(&mut other, take)
    })
}

fn overlay(from: &Path, to: &Path) {
    connected(|stream| send_folder(stream, from), |offer, manifest| offer.overlay(manifest, to, |_| true)).unwrap();
}

fn scribble(root: &Path, random: &mut fastrand::Rng) {
    for _ in 0..12 {
        let path =
            (0..random.usize(1..4)).fold(root.to_owned(), |path, _| path.join(random.char('a'..='c').to_string()));
        if path.ancestors().skip(1).any(Path::is_symlink) || fs::create_dir_all(path.parent().unwrap()).is_err() {
            continue;
        }
        crate::remove(&path).unwrap();
        match random.u8(..4) {
            0 => std::os::unix::fs::symlink(root.with_file_name("outside"), path).unwrap(),
            1 => fs::create_dir(path).unwrap(),
            _ => fs::write(path, random.u64(..).to_string().repeat(random.usize(..3))).unwrap(),
        }
    }
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(7).fill(&mut bytes);
    bytes
}

fn chunked(root: &Path) -> Manifest {
    crate::with_chunks(Manifest::scan(root).unwrap().entries().to_vec(), |entry| root.join(&entry.path)).unwrap()
}

#[test]
fn any_tree_lands_on_any_other_and_nothing_is_written_through_a_link() {
    for seed in 0..20 {
        let (place, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
        let [from, to, outside] = ["from", "to", "outside"].map(|name| place.path().join(name));
        fs::create_dir(&outside).unwrap();
        scribble(&from, &mut random);
        scribble(&to, &mut random);
        overlay(&from, &to);
        let got = Manifest::scan(&to).unwrap();
        assert!(
            Manifest::scan(&from).unwrap().entries().iter().all(|entry| got.get(&entry.path) == Some(entry)),
            "{seed}"
        );
        assert_eq!(crate::listing(&outside).count() + crate::listing(place.path()).count(), 3, "{seed}");
    }
}

#[test]
fn a_file_that_fails_holds_back_no_other_and_goes_on_where_it_stopped() {
    let place = tempfile::tempdir().unwrap();
    let [from, to] = ["from", "to"].map(|name| place.path().join(name));
    fs::create_dir(&from).unwrap();
    fs::write(from.join("large"), noise(6 << 20)).unwrap();
    fs::write(from.join("small"), "text").unwrap();
    File::create(from.join("sparse")).unwrap().set_len(40 << 20).unwrap();
    let (manifest, sent) = (chunked(&from), AtomicU64::new(0));
    let attempt = |reaches: u64| {
        let locate = |part: &Part<'_>| {
            sent.fetch_add(
                if part.offset < reaches { part.length } else { return Err(io::Error::other("bad sector")) },
                Ordering::Relaxed,
            );
            Ok(Supply::File(from.join(&part.entry.path)))
        };
        connected(
            |stream| send(stream, Ok(manifest.to_bytes()), locate),
            |offer, manifest| offer.overlay(manifest, &to, |_| true),
        )
    };
    assert_eq!(attempt(3 << 20).unwrap_err().to_string(), "bad sector");
    assert!(to.join("small").exists() && !to.join("large").exists());
    attempt(u64::MAX).unwrap();
    assert_eq!(sent.into_inner(), (6 << 20) + 4);
    assert!(fs::read(to.join("large")).unwrap() == noise(6 << 20));
    let sparse = fs::metadata(to.join("sparse")).unwrap();
    assert_eq!((sparse.len(), sparse.blocks()), (40 << 20, 0));
}

#[test]
fn ranges_that_bypass_the_page_cache_arrive_whole_and_keep_their_holes() {
    let place = tempfile::tempdir().unwrap();
    let [from, to] = ["from", "to"].map(|name| place.path().join(name));
    fs::create_dir(&from).unwrap();
    // Each has its bytes around the end of the first range, and ends on another kind of edge.
    for (name, past) in [("odd", (3 << 20) + 1), ("sector", (3 << 20) + 512), ("short", 7), ("even", 4 << 20)] {
        let bytes = [vec![0; 29 << 20], noise((3 << 20) + past)].concat();
        fs::write(from.join(name), &bytes).unwrap();
        overlay(&from, &to);
        assert!(fs::read(to.join(name)).unwrap() == bytes, "{name}");
        assert!(fs::metadata(to.join(name)).unwrap().blocks() * 512 < 8 << 20, "{name}");
    }
}

#[test]
fn a_file_that_changes_on_its_way_does_not_arrive() {
    let place = tempfile::tempdir().unwrap();
    let [from, to] = ["from", "to"].map(|name| place.path().join(name));
    fs::create_dir(&from).unwrap();
    fs::write(from.join("model"), "old").unwrap();
    for manifest in [Manifest::scan(&from).unwrap(), chunked(&from)] {
        fs::write(from.join("model"), "new").unwrap();
        File::open(from.join("model")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        let offer = |stream: &mut _| send(stream, Ok(manifest.to_bytes()), |_| Ok(Supply::File(from.join("model"))));
        let error = connected(offer, |offer, manifest| offer.overlay(manifest, &to, |_| true)).unwrap_err();
        assert!(error.to_string().contains("model changed") && !to.join("model").exists(), "{error}");
    }
}

/// Both ways into a store.
fn stored(store: &ContentStore, manifest: &Manifest, from: &Path, is_for_later: bool) -> io::Result<()> {
    let offer =
        |stream: &mut _| send(stream, Ok(manifest.to_bytes()), |part| Ok(Supply::File(from.join(&part.entry.path))));
    connected(offer, |offer, manifest| {
        if !is_for_later {
            return offer.store(manifest, store).map(drop);
        }
        let (_held, missing) = (store.hold()?, store.missing(manifest)?);
        let id = store.begin(&offer.bytes, &missing)?;
        store.fetch_for_later(offer, &missing).and_then(|()| store.finish(&id, manifest))
    })
}

#[test]
fn a_store_keeps_each_size_whole_and_no_bytes_under_the_hash_of_others() {
    let place = tempfile::tempdir().unwrap();
    let from = place.path().join("from");
    fs::create_dir(&from).unwrap();
    let sizes = [0, 5, (300 << 10) + 1, 400 << 10, 2 << 20, (2 << 20) + 1, (17 << 20) + 1];
    let mut files = sizes.map(noise).to_vec();
    files.extend([[noise(70 << 10), vec![0; 300 << 10]].concat(), vec![0; 300 << 10]]);
    let entry = |(name, bytes): (usize, &Vec<u8>), hash| {
        fs::write(from.join(name.to_string()), bytes).unwrap();
        Entry { path: name.to_string(), size: bytes.len() as u64, hash, ..Entry::default() }
    };
    let right =
        Manifest::new(files.iter().enumerate().map(|file| entry(file, Manifest::id(file.1))).collect()).unwrap();
    let wrong =
        Manifest::new(files.iter().enumerate().map(|file| entry(file, Manifest::id(&[file.0 as u8]))).collect())
            .unwrap();
    for is_for_later in [false, true] {
        let store = ContentStore::at(place.path().join(is_for_later.to_string()));
        assert!(stored(&store, &wrong, &from, is_for_later).is_err_and(|error| error.to_string().contains("changed")));
        assert_eq!(store.missing(&wrong).unwrap().len(), files.len());
        assert_eq!(crate::listing(&store.root.join("drafts")).count(), 0);
        stored(&store, &right, &from, is_for_later).unwrap();
        for bytes in &files {
            assert!(fs::read(store.blob(&Manifest::id(bytes)).unwrap()).unwrap() == *bytes, "{}", bytes.len());
        }
    }
}

#[test]
fn what_a_broken_transfer_has_left_in_a_store_counts_until_a_power_cut() {
    for (is_for_later, has_lost_power) in [(false, false), (false, true), (true, false), (true, true)] {
        let place = tempfile::tempdir().unwrap();
        let (from, all) = (place.path().join("from"), ContentStore::at(place.path().join("store")));
        let (store, first) = (all.of_owner("own"), noise(256 << 10));
        fs::create_dir(&from).unwrap();
        fs::write(from.join("first"), &first).unwrap();
        fs::write(from.join("second"), "text").unwrap();
        let manifest = chunked(&from);
        fs::remove_file(from.join("second")).unwrap();
        stored(&store, &manifest, &from, is_for_later).unwrap_err();
        all.collect_garbage(std::time::Duration::from_hours(1), &std::collections::HashSet::new()).unwrap();
        if has_lost_power {
            let arrived = crate::listing(&store.root.join("arrived")).next().unwrap().path();
            fs::write(&arrived, vec![0; first.len()]).unwrap();
            fs::rename(&arrived, arrived.with_extension("another-boot")).unwrap();
        }
        assert_eq!(store.missing(&manifest).unwrap().len(), 1 + usize::from(has_lost_power));
        fs::write(from.join("second"), "text").unwrap();
        stored(&store, &manifest, &from, is_for_later).unwrap();
        assert!(fs::read(store.blob(&Manifest::id(&first)).unwrap()).unwrap() == first);
        assert_eq!(crate::listing(&store.root.join("arrived")).count(), 0);
    }
}

/// Calls its function once its first bytes have been read.
struct Interrupted<'a, F>(&'a [u8], Option<F>);

impl<F: FnOnce()> Read for Interrupted<'_, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(meanwhile) = self.1.take_if(|_| self.0.len() < 8 << 20) {
            meanwhile();
        }
        self.0.read(buffer)
    }
}

#[test]
fn uploads_of_one_large_file_at_once_all_succeed() {
    let (place, bytes) = (tempfile::tempdir().unwrap(), noise(32 << 20));
    let store = ContentStore::at(place.path().into());
    let entry = Entry { path: "a".into(), size: 32 << 20, hash: Manifest::id(&bytes), ..Entry::default() };
    let (_held, manifest) = (store.hold().unwrap(), Manifest::new(vec![entry]).unwrap());
    let (part, mut received) = (manifest.parts().next().unwrap(), 0);
    let upload = |received: u64| {
        let mut rest = &bytes[received as usize..];
        store.take_rest(&part, received, &mut rest).unwrap();
        assert!(rest.is_empty());
    };
    let others = || {
        received = store.received(&part);
        upload(0);
        upload(received);
    };
    store.take_rest(&part, 0, &mut Interrupted(&bytes, Some(others))).unwrap();
    assert!(received > 0);
    upload(received);
    store.put_manifest(&manifest).unwrap();
    assert!(fs::read(store.blob(part.hash).unwrap()).unwrap() == bytes);
    assert_eq!(crate::listing(&store.root.join("drafts")).count(), 0);
}

#[test]
fn a_bucket_never_gets_the_whole_of_a_chunk_that_has_changed() {
    let (place, bucket) = (tempfile::tempdir().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    fs::write(place.path().join("model"), "old").unwrap();
    let manifest = chunked(place.path());
    fs::write(place.path().join("model"), "new").unwrap();
    let request = web::Request { url: format!("http://{}/chunk", bucket.local_addr().unwrap()), headers: Vec::new() };
    let tags = put_parts(&manifest, vec![(0, request)], &|_| Ok(Supply::File(place.path().join("model")))).unwrap();
    assert!(tags[&0].as_ref().is_err_and(|why| why.contains("model changed")), "{tags:?}");
    let got = io::read_to_string(bucket.accept().unwrap().0).unwrap();
    assert!(got.contains("content-length: 3") && got.ends_with("\r\n\r\n"), "{got}");
}

#[test]
fn a_server_reads_no_file_on_a_nodes_word() {
    let place = tempfile::tempdir().unwrap();
    fs::write(place.path().join("key"), "secret").unwrap();
    let manifest = Manifest::scan(place.path()).unwrap().to_bytes();
    let there = |_: &Part<'_>| Ok(Supply::There { path: place.path().join("key"), may_link: false });
    let to = place.path().join("to");
    assert!(
        connected(|stream| send(stream, Ok(manifest), there), |offer, manifest| offer.overlay(manifest, &to, |_| true))
            .is_err()
    );
    assert!(!to.join("key").exists());
}

#[test]
fn a_project_finds_in_the_store_only_what_it_has_sent() {
    let place = tempfile::tempdir().unwrap();
    let (from, store) = (place.path().join("from"), ContentStore::at(place.path().join("store")));
    fs::create_dir(&from).unwrap();
    fs::write(from.join("data"), noise(3 << 20)).unwrap();
    let (manifest, [own, other]) = (chunked(&from), ["own", "other"].map(|name| store.of_owner(name)));
    let offer = |stream: &mut _| send(stream, Ok(manifest.to_bytes()), |_| Ok(Supply::File(from.join("data"))));
    let id = connected(offer, |offer, manifest| offer.store(manifest, &own)).unwrap();
    assert!(own.has(&id) && own.missing(&manifest).unwrap().is_empty());
    assert!(!other.has(&id) && other.manifest(&id).is_err());
    assert_eq!(other.missing(&manifest).unwrap().len(), manifest.parts().count());
}

/// The bytes of one file, with the manifest of a tree of it.
fn lone_file(length: usize) -> (Vec<u8>, Manifest) {
    let bytes = noise(length);
    let entry = Entry { path: "a".into(), size: length as u64, hash: Manifest::id(&bytes), ..Entry::default() };
    (bytes, Manifest::new(vec![entry]).unwrap())
}

#[test]
fn a_large_file_in_a_store_is_linked_unless_it_has_been_written_to() {
    let (place, (bytes, manifest)) = (tempfile::tempdir().unwrap(), lone_file(1 << 20));
    let (store, part) = (ContentStore::at(place.path().join("store")), manifest.parts().next().unwrap());
    let (_held, id) = (store.hold().unwrap(), store.begin(&manifest.to_bytes(), &[]).unwrap());
    store.take_rest(&part, 0, &mut &bytes[..]).unwrap();
    store.finish(&id, &manifest).unwrap();
    let blob = store.blob(part.hash).unwrap();
    let is_linked = |name| Assembly::open(&place.path().join(name), &manifest, |_| true).unwrap().link(&part, &blob);
    assert!(part.entry.is_at(&blob), "it would be hashed again");
    fs::write(&blob, vec![1; bytes.len()]).unwrap();
    assert!(!is_linked("spoilt"));
    fs::write(&blob, &bytes).unwrap();
    assert!(is_linked("mended"));
}

#[test]
fn two_users_who_have_begun_one_tree_both_finish_it() {
    let (place, (bytes, manifest)) = (tempfile::tempdir().unwrap(), lone_file(10));
    let users = ["first", "second"].map(|name| ContentStore::at(place.path().into()).of_owner(name));
    let _held = users[0].hold().unwrap();
    let [id, _] = users.each_ref().map(|user| user.begin(&manifest.to_bytes(), &[]).unwrap());
    for user in users {
        let manifest = user.manifest(&id).unwrap();
        assert!(!user.has(&id));
        user.take(&user.missing(&manifest).unwrap()[0], &mut &bytes[..]).unwrap();
        user.finish(&id, &manifest).unwrap();
        assert!(user.has(&id));
    }
}

#[test]
fn garbage_is_what_a_power_cut_has_torn_and_no_upload_that_goes_on() {
    let (place, (bytes, manifest)) = (tempfile::tempdir().unwrap(), lone_file(5 << 20));
    let (store, hour) = (ContentStore::at(place.path().into()), std::time::Duration::from_hours(1));
    let (_held, id) = (store.hold().unwrap(), store.begin(&manifest.to_bytes(), &[]).unwrap());
    let [begun, torn] = [&id, &Manifest::id(b"another")].map(|id| place.path().join("partial").join(id));
    File::open(begun).unwrap().set_modified(std::time::SystemTime::now() - hour * 2).unwrap();
    fs::write(&torn, "").unwrap();
    store.take(&manifest.parts().next().unwrap(), &mut store.arriving(&id, &bytes[..]).unwrap()).unwrap();
    store.collect_garbage(hour, &[].into()).unwrap();
    assert!(!torn.exists() && store.missing(&store.manifest(&id).unwrap()).unwrap().is_empty());
}
