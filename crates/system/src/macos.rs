use std::{
    ffi::{CStr, c_int},
    fs::File,
    io,
    mem::MaybeUninit,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use nix::{
    NixPath,
    errno::Errno,
    libc,
    sys::{socket::MsgFlags, statfs},
};

use crate::FileChange;

pub(crate) const DESCRIPTORS: &str = "/dev/fd";
/// `OPEN_MAX`. A higher limit is refused, whatever the hard one says.
pub(crate) const MOST_OPEN_FILES: Option<u64> = Some(10_240);
pub const LONGEST_SOCKET_PATH: usize = 103;
pub const RECEIVE_FOR_ONESELF: MsgFlags = MsgFlags::empty();

/// `/dev/fd` does not lead into a folder.
pub fn path_to(_: &File) -> Option<PathBuf> {
    None
}

pub fn own_program() -> PathBuf {
    std::env::current_exe().unwrap_or("towline".into())
}

pub fn opener() -> Option<&'static str> {
    std::env::var_os("SSH_CONNECTION").is_none().then_some("open")
}

pub fn boot() -> String {
    let mut text = [0_u8; 64];
    let (name, mut size) = (c"kern.bootsessionuuid", text.len());
    // SAFETY: the call writes at most `size` bytes, and sets no value.
    unsafe { libc::sysctlbyname(name.as_ptr(), text.as_mut_ptr().cast(), &raw mut size, std::ptr::null_mut(), 0) };
    CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into()
}

fn describe(pid: u32) -> Option<libc::proc_bsdinfo> {
    let (mut about, size) = (MaybeUninit::<libc::proc_bsdinfo>::uninit(), size_of::<libc::proc_bsdinfo>() as c_int);
    // SAFETY: the call writes at most `size` bytes.
    let written =
        unsafe { libc::proc_pidinfo(pid as c_int, libc::PROC_PIDTBSDINFO, 0, about.as_mut_ptr().cast(), size) };
    // SAFETY: it has written all of them.
    (written == size).then(|| unsafe { about.assume_init() }).filter(|about| about.pbi_status != libc::SZOMB)
}

pub fn birth(pid: u32) -> Option<String> {
    describe(pid).map(|about| format!("{}.{}", about.pbi_start_tvsec, about.pbi_start_tvusec))
}

/// A process keeps its program's name.
pub fn name_process(_: &CStr) {}

pub fn has_name(pid: u32, _: &CStr) -> bool {
    let name = |pid| describe(pid).map(|about| about.pbi_comm.into_iter().take_while(|byte| *byte != 0));
    name(pid).zip(name(std::process::id())).is_some_and(|(its, own)| its.eq(own))
}

pub fn exchange(one: &Path, other: &Path) -> io::Result<()> {
    // SAFETY: both are C strings that outlive the call.
    let swap = |one: &CStr, other: &CStr| unsafe { libc::renamex_np(one.as_ptr(), other.as_ptr(), libc::RENAME_SWAP) };
    Errno::result(one.with_nix_path(|one| other.with_nix_path(|other| swap(one, other)))??)?;
    Ok(())
}

pub fn sync_file_system(folder: &Path) -> io::Result<()> {
    const FULLY_AND_WAITING: c_int = 0x01 | 0x02;
    unsafe extern "C" {
        safe fn fsync_volume_np(file: c_int, flags: c_int) -> c_int;
    }
    let folder = File::open(folder)?;
    match fsync_volume_np(folder.as_raw_fd(), FULLY_AND_WAITING) {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

pub fn open_uncached(_: &Path) -> Option<File> {
    None
}

pub fn begin_writing(_: &File, _: u64, _: u64) {}

pub fn evict(_: &File, _: u64, _: u64) {}

pub fn allocate(mut file: &File, size: i64) -> io::Result<()> {
    io::copy(&mut io::Read::take(io::repeat(0), size as u64), &mut file).map(drop)
}

pub fn is_shared_disk(folder: &Path) -> bool {
    statfs::statfs(folder).is_ok_and(|disk| !disk.flags().contains(nix::mount::MntFlags::MNT_LOCAL))
}

pub fn page_out(_: &'static [u8]) {}

/// There is none, so callers look again from time to time.
pub enum Watcher {}
pub type WatchId = i32;

impl Watcher {
    pub fn open() -> Option<Self> {
        None
    }

    pub fn add(&self, _: &File, _: FileChange) -> Option<WatchId> {
        match *self {}
    }

    pub fn remove(&self, _: WatchId) {
        match *self {}
    }

    pub fn wait(&self) -> io::Result<Vec<Option<WatchId>>> {
        match *self {}
    }
}
