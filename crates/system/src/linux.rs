use std::{
    ffi::CStr,
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::{Path, PathBuf},
};

use nix::{
    errno::Errno,
    fcntl::{AT_FDCWD, FallocateFlags, PosixFadviseAdvice, RenameFlags, fallocate, posix_fadvise, renameat2},
    libc,
    sys::{
        inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor},
        socket::MsgFlags,
        statfs,
    },
};

use crate::FileChange;

pub(crate) const DESCRIPTORS: &str = "/proc/self/fd";
pub(crate) const MOST_OPEN_FILES: Option<u64> = None;
/// The longest path that a Unix socket's address holds.
pub const LONGEST_SOCKET_PATH: usize = 107;
/// The flag of `recvmsg` that keeps a received file from the programs that this process starts.
pub const RECEIVE_FOR_ONESELF: MsgFlags = MsgFlags::MSG_CMSG_CLOEXEC;

/// A short path to an open file or folder, for this process alone.
pub fn path_to(file: &File) -> Option<PathBuf> {
    Some(format!("{DESCRIPTORS}/{}", file.as_raw_fd()).into())
}

/// Stays this very program, even after the file is replaced.
pub fn own_program() -> PathBuf {
    "/proc/self/exe".into()
}

/// The program that opens a file in the user's browser. None without a screen.
pub fn opener() -> Option<&'static str> {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    (is_set("DISPLAY") || is_set("WAYLAND_DISPLAY")).then_some("xdg-open")
}

/// Differs after each start of the machine.
pub fn boot() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

/// Tells a process from others that have had its id. None once it has ended, even if nobody has waited for it.
pub fn birth(pid: u32) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| !["Z", "X"].contains(state))?;
    Some(format!("{}/{}", boot(), fields.nth(18)?))
}

/// Sets the short name that `top` and `pgrep` show.
pub fn name_process(name: &CStr) {
    let _ = nix::sys::prctl::set_name(name);
}

pub fn has_name(pid: u32, name: &CStr) -> bool {
    fs::read(format!("/proc/{pid}/comm")).is_ok_and(|own| own.trim_ascii() == name.to_bytes())
}

/// Swaps two names in one step.
pub fn exchange(one: &Path, other: &Path) -> io::Result<()> {
    Ok(renameat2(AT_FDCWD, one, AT_FDCWD, other, RenameFlags::RENAME_EXCHANGE)?)
}

/// Makes all that was written to the folder's file system durable.
pub fn sync_file_system(folder: &Path) -> io::Result<()> {
    Ok(nix::unistd::syncfs(File::open(folder)?)?)
}

/// Opens a file for writes that bypass the page cache. None on a shared disk, where each would wait for the network.
pub fn open_uncached(path: &Path) -> Option<File> {
    File::options().write(true).custom_flags(libc::O_DIRECT).open(path).ok().filter(|_| !is_shared_disk(path))
}

/// Begins to write a range to the disk, and does not wait for that.
pub fn begin_writing(file: &File, offset: u64, length: u64) {
    // SAFETY: the call takes no pointer, and the descriptor is open.
    unsafe { libc::sync_file_range(file.as_raw_fd(), offset as _, length as _, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Takes a range out of the page cache. What is not on the disk yet only begins to be written.
pub fn evict(file: &File, offset: u64, length: u64) {
    let _ = posix_fadvise(file, offset as _, length as _, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
}

/// Takes room on the disk for an empty file.
pub fn allocate(file: &File, size: i64) -> io::Result<()> {
    Ok(fallocate(file, FallocateFlags::empty(), 0, size)?)
}

/// Whether other machines may have the folder too.
pub fn is_shared_disk(folder: &Path) -> bool {
    // NFS, SMB, SMB2, CIFS, Lustre, GPFS, BeeGFS, Ceph, AFS, 9P and FUSE, as statfs(2) and their sources number them.
    const SHARED: [u32; 11] = [
        0x6969,
        0x517B,
        0xFE53_4D42,
        0xFF53_4D42,
        0x0BD0_0BD0,
        0x4750_4653,
        0x1983_0326,
        0x00C3_6400,
        0x5346_414F,
        0x0102_1997,
        0x6573_5546,
    ];
    statfs::statfs(folder).is_ok_and(|disk| SHARED.contains(&(disk.filesystem_type().0 as u32)))
}

/// Takes constant bytes out of this process's memory. They are read from its file again when they are next used.
pub fn page_out(bytes: &'static [u8]) {
    const LARGEST_PAGE: usize = 64 << 10;
    let pages = bytes.get(bytes.as_ptr().align_offset(LARGEST_PAGE)..).unwrap_or_default();
    // SAFETY: the advice changes no content, and the range lies within `bytes`.
    unsafe { libc::madvise(pages.as_ptr().cast_mut().cast(), pages.len() & !(LARGEST_PAGE - 1), libc::MADV_PAGEOUT) };
}

/// Tells of changes to open files, also when they are renamed.
pub struct Watcher(Inotify);
pub type WatchId = WatchDescriptor;

impl Watcher {
    pub fn open() -> Option<Self> {
        Inotify::init(InitFlags::IN_CLOEXEC).ok().map(Self)
    }

    /// A file that is watched already keeps its id.
    pub fn add(&self, file: &File, change: FileChange) -> Option<WatchId> {
        let flag = match change {
            FileChange::Content => AddWatchFlags::IN_MODIFY,
            FileChange::Attributes => AddWatchFlags::IN_ATTRIB,
        };
        self.0.add_watch(&path_to(file)?, flag).ok()
    }

    pub fn remove(&self, id: WatchId) {
        let _ = self.0.rm_watch(id);
    }

    /// Waits for changes. One without an id may be to any file.
    pub fn wait(&self) -> io::Result<Vec<Option<WatchId>>> {
        let events =
            self.0.read_events().or_else(|errno| if errno == Errno::EINTR { Ok(Vec::new()) } else { Err(errno) })?;
        Ok(events
            .iter()
            .map(|event| (!event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW)).then_some(event.wd))
            .collect())
    }
}
