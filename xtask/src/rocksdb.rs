//! The two packaged releases of RocksDB that the tests and the benchmark use.

use std::path::PathBuf;
use std::process::Command;

use crate::shell::{Run, conda_package};

/// The one that the Rust example's crate goes with.
const NEW_RELEASE: &str = "11.8";

/// The system's library. On Debian 12 that is 7.8.
pub(crate) fn system() -> Option<PathBuf> {
    let mut ask = Command::new("pkg-config");
    ask.args(["--variable=libdir", "rocksdb"]);
    let folder = ask.works().then(|| ask.read().ok())??;
    Some(PathBuf::from(folder).join("librocksdb.so")).filter(|library| library.exists())
}

/// conda-forge's, which is installed in the build folder if `may_install`.
pub(crate) fn newest(may_install: bool) -> Option<PathBuf> {
    let prefix = crate::shell::target_dir().join(format!("rocksdb-{NEW_RELEASE}"));
    let library = prefix.join("lib/librocksdb.so");
    let install = || may_install && conda_package(&prefix, &[&format!("rocksdb={NEW_RELEASE}")]);
    (library.exists() || install()).then_some(library)
}
