//! The longest builds, begun at the lowest priority so that they use what the earlier checks leave idle.

use std::process::{Child, Command, Stdio};

/// Builds that are running. Dropping it stops them.
pub(crate) struct HeadStart(Vec<Child>);

impl HeadStart {
    /// A failure is ignored here. The check that needs a build runs it again, and cargo makes that wait.
    pub(crate) fn give(builds: impl IntoIterator<Item = Command>) -> Self {
        Self(builds.into_iter().filter_map(|build| quietly(&build).spawn().ok()).collect())
    }
}

impl Drop for HeadStart {
    fn drop(&mut self) {
        for build in &mut self.0 {
            _ = build.kill().and_then(|()| build.wait());
        }
    }
}

fn quietly(build: &Command) -> Command {
    let mut nice = Command::new("nice");
    nice.args(["-n", "19"]).arg(build.get_program()).args(build.get_args());
    build.get_current_dir().map(|folder| nice.current_dir(folder));
    for (name, value) in build.get_envs() {
        match value {
            Some(value) => nice.env(name, value),
            None => nice.env_remove(name),
        };
    }
    nice.stdout(Stdio::null()).stderr(Stdio::null());
    nice
}
