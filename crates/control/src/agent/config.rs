//! The agent's configuration file.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::protocol::DEFAULT_SOCKET;
use super::select::Selector;
use super::settings::{ClassRule, Pattern, Settings};
use crate::source::Source;
use crate::{ConfigError, InstalledFunction, Size, Spec, function};

/// The most cgroups that one agent manages, and the most rules that it has.
pub const CGROUPS_MAX: usize = 1024;

const SOCKET_PATH_BYTES_MAX: usize = 107;

/// A whole configuration.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The control socket.
    pub socket: PathBuf,
    /// A cgroup follows the first that names it.
    pub rules: Vec<Rule>,
    /// The pushdown functions to load for a target.
    pub functions: Vec<InstalledFunction>,
    /// Where they are handed over.
    pub function_socket: PathBuf,
    /// The name or number of the one user besides root who may have them.
    pub target_user: Option<String>,
}

/// Some cgroups, and what each of them gets.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rule {
    /// Which.
    pub cgroups: Selector,
    /// What.
    pub settings: Settings,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    socket: Option<PathBuf>,
    #[serde(default)]
    cgroup: Vec<WrittenRule>,
    #[serde(default)]
    function: Vec<InstalledFunction>,
    function_socket: Option<PathBuf>,
    target_user: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenRule {
    path: Option<Pattern>,
    unit: Option<Pattern>,
    policy: Spec,
    budget: Option<Size>,
    #[serde(default)]
    count_hits: bool,
    #[serde(default)]
    class: Vec<ClassRule>,
}

impl Config {
    /// Reads a file. `check_policy` says what is wrong with a rule's policy, if anything is.
    pub fn read(
        path: &Path,
        check_policy: impl Fn(&Settings) -> Result<(), String>,
    ) -> Result<Self, ConfigError> {
        let source = Source::read(path)?;
        let written: Written = source.parse()?;
        if written.cgroup.len() > CGROUPS_MAX {
            return Err(source.error("cgroup", format!("there may be {CGROUPS_MAX} at most")));
        }
        let folder = std::path::absolute(source.resolve(Path::new("."))).unwrap_or_default();
        let mut rules: Vec<Rule> = Vec::new();
        for (at, rule) in written.cgroup.into_iter().enumerate() {
            let fail = |key: &str, why: &str| source.error(&format!("cgroup[{at}].{key}"), why);
            let WrittenRule { path, unit, policy, budget, count_hits, class: classes } = rule;
            let (key, cgroups) = match (path, unit) {
                (Some(path), None) if path.as_str().contains("**") => {
                    return Err(fail(
                        "path",
                        "write one * for each level; a policy covers those below",
                    ));
                }
                (Some(path), None) => ("path", Selector::Path(path)),
                (None, Some(unit)) if unit.as_str().contains('/') => {
                    return Err(fail("unit", "a unit's name has no /; for a path, write `path`"));
                }
                (None, Some(unit)) => ("unit", Selector::Unit(unit)),
                _ => return Err(fail("path", "a cgroup needs a `path` or a `unit`, and not both")),
            };
            if rules.iter().any(|earlier| earlier.cgroups.is_same(&cgroups)) {
                return Err(fail(key, &format!("{cgroups} has been given a policy above")));
            }
            let mut settings = Settings { policy, budget, count_hits, classes };
            settings.resolve(&folder);
            settings.check().map_err(|(key, why)| fail(&key, &why))?;
            check_policy(&settings).map_err(|why| fail("policy", &why))?;
            rules.push(Rule { cgroups, settings });
        }
        let socket = written.socket.map_or(DEFAULT_SOCKET.into(), |socket| folder.join(socket));
        if socket.is_dir() || socket.as_os_str().len() > SOCKET_PATH_BYTES_MAX {
            let why =
                format!("{socket:?} must name a file, in at most {SOCKET_PATH_BYTES_MAX} bytes");
            return Err(source.error("socket", why));
        }
        let mut functions = written.function;
        functions
            .iter_mut()
            .flat_map(|it| &mut it.path)
            .for_each(|path| *path = folder.join(&path));
        let function_socket =
            folder.join(written.function_socket.unwrap_or(function::DEFAULT_SOCKET.into()));
        function::check(&functions, Some(&function_socket), &source)?;
        Ok(Self { socket, rules, functions, function_socket, target_user: written.target_user })
    }
}
