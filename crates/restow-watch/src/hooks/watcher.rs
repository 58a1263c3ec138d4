//! Hooks the functions of the [table], and tells the observer of their calls.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::OnceLock;

use super::call::{Call, Handler};
use super::driver::{self, LEGACY_STREAM, OUT_OF_MEMORY, PER_THREAD_STREAM, SUCCESS};
use super::graphs::{self, Nodes};
use super::operands::{Node, Operands};
use super::reach::{Reach, read};
use super::table::{self, Flags, Knowledge, Role, Stream};
use super::uploads::Upload;
use super::{kernels, patch};
use crate::captures;
use crate::observer::{Kind, Observer, Status, Work};
use crate::reporting::{counted, is_unwatched, unless_wanted, unwatched};

pub(crate) fn watch(observer: &'static dyn Observer) -> bool {
    static IS_WATCHING: OnceLock<bool> = OnceLock::new();
    *IS_WATCHING.get_or_init(|| hook_all(observer).is_some())
}

pub(crate) fn unknown_functions() -> Vec<String> {
    let mut names = driver::exported_functions().unwrap_or_default();
    names.retain(|name| matches!(table::look_up(name), Knowledge::Unknown));
    names
}

fn hook_all(observer: &'static dyn Observer) -> Option<()> {
    // Without this function, no launch could be read.
    driver::address_of("cuFuncGetParamInfo")?;
    let mut names: Vec<_> =
        driver::exported_functions()?.into_iter().map(|it| (table::look_up(&it), it)).collect();
    // Several names may share one function. A watched name then wins over a harmless one, and both win over
    // an unknown one.
    names.sort_by_key(|(knowledge, _)| match knowledge {
        Knowledge::Watched(_) => 0,
        Knowledge::Harmless => 1,
        Knowledge::Unknown => 2,
    });
    let mut functions = BTreeMap::new();
    for (knowledge, name) in names {
        let role = match knowledge {
            Knowledge::Watched(role) => Some(role),
            Knowledge::Harmless => None,
            Knowledge::Unknown => Some(Role::Asks(Operands::Hidden)),
        };
        let null_stream = table::without_per_thread_suffix(&name).map_or(0, |_| PER_THREAD_STREAM);
        let watcher = role.map(|role| Watcher { observer, role, null_stream });
        functions.entry(driver::address_of(&name)?).or_insert(watcher);
    }
    let handlers = functions.into_iter().filter_map(|(address, watcher)| {
        let watcher = watcher?;
        Some((address, Box::new(move |call: &Call| watcher.handle(call)) as Handler))
    });
    // SAFETY: these are distinct functions of the driver, and none is among those that follow captures.
    unsafe { patch::hook_all(handlers.collect()) }
}

/// The hook of one function. Its unsafe blocks all rest on two facts: the role describes the function's
/// arguments, and the program keeps the function's rules.
struct Watcher {
    observer: &'static dyn Observer,
    role: Role,
    /// The stream that null means to this function.
    null_stream: u64,
}

impl Watcher {
    fn handle(&self, call: &Call) -> Status {
        // The driver may reuse a handle at once, so forget it before the call, even in unwatched code.
        match self.role {
            Role::Unloads => kernels::forget_all(),
            Role::DestroysExecutable => graphs::forget_executable(call.argument(0)),
            Role::DestroysGraph => graphs::forget_graph(call.argument(0)),
            _ => {}
        }
        if is_unwatched() {
            if let Role::UpdatesExecutable | Role::ChangesExecutableNode(_) = self.role {
                graphs::forget_executable(call.argument(0));
            }
            return call.run();
        }
        unwatched(|| {
            loop {
                // Only the driver's own lack of memory is retried, not a refusal by the observer.
                let mut was_short = false;
                let status = self.attempt(call, &mut || {
                    let status = call.run();
                    was_short = status == OUT_OF_MEMORY;
                    status
                });
                if !(was_short && self.make_room(call)) {
                    return status;
                }
            }
        })
    }

    /// Asks the observer for room, if the call is one that can be tried again.
    #[cold]
    fn make_room(&self, call: &Call) -> bool {
        /// `CU_MEM_LOCATION_TYPE_DEVICE`, which is the third field of a `CUmemAllocationProp`.
        const ON_DEVICE: u32 = 1;
        let bytes = match self.role {
            Role::Allocates(factors) => {
                factors.iter().map(|&index| call.argument(index)).reduce(u64::saturating_mul)
            }
            // SAFETY: see the type.
            Role::CreatesPiece => match unsafe { read::<[u32; 3]>(call.argument(2)) } {
                Some([_, _, ON_DEVICE]) => Some(call.argument(1)),
                _ => return false,
            },
            Role::Queues(_, Operands::Kernel(..)) | Role::Instantiates(_) | Role::LaunchesGraph => {
                None
            }
            _ => return false,
        };
        self.observer.make_room(bytes)
    }

    fn attempt(&self, call: &Call, run: &mut impl FnMut() -> Status) -> Status {
        match self.role {
            Role::Queues(stream, operands) => {
                // SAFETY: see the type.
                unsafe {
                    operands.for_each_copy(call, |copy| {
                        if let Some(upload) = copy.as_upload() {
                            self.note_upload(&upload, true);
                        }
                        if let Some((source, target)) = copy.as_linear_from_device() {
                            self.observer.note_copy(source, target);
                        }
                    });
                }
                let kind = self.queued(call, stream);
                let unreported = (kind != Kind::Captured).then(|| unless_wanted(&mut *run));
                unreported.flatten().unwrap_or_else(|| self.report_call(call, operands, kind, run))
            }
            Role::Asks(operands) => unless_wanted(&mut *run)
                .unwrap_or_else(|| self.report_call(call, operands, Kind::Query, run)),
            Role::Exports(operands) => self.report_call(call, operands, Kind::Exported, run),
            Role::LaunchesGraph => self.launch_graph(call, run),
            Role::AddsNode(node, index) => {
                let status = self.describe_node(node, call.argument(index), run);
                if let (SUCCESS, Node::Tagged) = (status, node) {
                    // SAFETY: see the type. The driver has written the new node.
                    unsafe {
                        let node = read(call.argument(0)).unwrap_or(0);
                        graphs::note_new_node(call.argument(1), node, call.argument(index));
                    }
                }
                status
            }
            Role::ChangesNode(node, index) => self.describe_node(node, call.argument(index), run),
            Role::Instantiates(_) | Role::UpdatesExecutable | Role::ChangesExecutableNode(_) => {
                self.change_executable(call, run)
            }
            Role::Allocates(_)
            | Role::CreatesPiece
            | Role::Unloads
            | Role::DestroysExecutable
            | Role::DestroysGraph => run(),
        }
    }

    /// The kind of a call that puts work on a stream.
    fn queued(&self, call: &Call, stream: Stream) -> Kind {
        let given = match stream {
            Stream::Default => 0,
            Stream::Argument(index) => call.argument(index),
            // SAFETY: see the type. The stream is the fifth word of a `CUlaunchConfig`.
            Stream::InConfig => unsafe { read::<[u64; 5]>(call.argument(0)) }.map_or(0, |it| it[4]),
        };
        let stream = match given {
            0 => self.null_stream,
            LEGACY_STREAM => 0,
            other => other,
        };
        // SAFETY: the program is handing this stream to the driver.
        if stream != 0 && captures::may_be_under_way() && unsafe { driver::is_capturing(stream) } {
            return Kind::Captured;
        }
        Kind::Queued { stream: stream as _ }
    }

    fn report(&self, reach: &Reach, kind: Kind, run: &mut dyn FnMut() -> Status) -> Status {
        // A captured kernel that cannot be read does not run now. Its graph's launches will be unknown.
        let is_unknown = reach.is_unknown && kind != Kind::Captured;
        let kind = if is_unknown { Kind::Unknown } else { kind };
        counted(|| self.observer.around(&Work { words: &reach.words, kind }, run))
    }

    fn report_call(
        &self,
        call: &Call,
        operands: Operands,
        kind: Kind,
        run: &mut dyn FnMut() -> Status,
    ) -> Status {
        with_empty_reach(|reach| {
            // SAFETY: see the type.
            unsafe { operands.add_to(call, reach) };
            self.report(reach, kind, run)
        })
    }

    /// Tells the observer of an upload's entries, and returns them.
    ///
    /// # Safety
    /// As for [`Upload::read`].
    unsafe fn note_upload(&self, upload: &Upload, is_running: bool) -> Vec<(u64, u64)> {
        // SAFETY: the caller's promise.
        let entries = with_empty_reach(|it| unsafe { upload.read(is_running, &mut it.words) });
        if !entries.is_empty() {
            self.observer.note_upload(&entries);
        }
        entries
    }

    fn launch_graph(&self, call: &Call, run: &mut dyn FnMut() -> Status) -> Status {
        let contents = graphs::contents_of(call.argument(0));
        // The program may have written other pointers into an upload's source since the last launch.
        let uploads = contents.iter().flat_map(|contents| &contents.uploads);
        // SAFETY: nothing is assumed of the source.
        let entries = uploads.flat_map(|upload| unsafe { self.note_upload(upload, false) });
        let uploaded: Vec<_> = entries.map(|(_, word)| word).collect();
        unless_wanted(&mut *run).unwrap_or_else(|| {
            let unknown = Reach { words: Vec::new(), is_unknown: true };
            let mut reach = Cow::Borrowed(contents.as_ref().map_or(&unknown, |it| &it.reach));
            // A later upload of the graph may overwrite a table after an earlier node has used it.
            if !uploaded.is_empty() {
                reach.to_mut().words.extend(uploaded);
            }
            self.report(&reach, self.queued(call, Stream::Argument(1)), run)
        })
    }

    /// Reports a call that names the addresses of these nodes, and does not run them.
    fn report_nodes(&self, nodes: &Nodes, kind: Kind, run: &mut dyn FnMut() -> Status) -> Status {
        self.report(&graphs::joined(nodes).reach, kind, run)
    }

    fn describe_node(&self, node: Node, argument: u64, run: &mut dyn FnMut() -> Status) -> Status {
        unless_wanted(&mut *run).unwrap_or_else(|| {
            // SAFETY: see the type.
            self.report_nodes(&unsafe { node.read(0, argument) }, Kind::Query, run)
        })
    }

    /// Makes or changes an executable graph, and records the addresses that its launches will name.
    fn change_executable(&self, call: &Call, run: &mut dyn FnMut() -> Status) -> Status {
        /// `CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH`: kernels may launch the graph, unseen.
        const DEVICE_LAUNCH: u64 = 4;
        let [first, second, third] = [0, 1, 2].map(|index| call.argument(index));
        // SAFETY: see the type.
        let (nodes, flags) = unsafe {
            let nodes = match self.role {
                Role::ChangesExecutableNode(node) => node.read(second, third),
                _ => Node::Graph.read(0, second),
            };
            let flags = match self.role {
                Role::Instantiates(Flags::InThirdArgument) => third,
                Role::Instantiates(Flags::BehindThirdArgument) => read(third).unwrap_or(0),
                _ => 0,
            };
            (nodes, flags)
        };
        let is_new = matches!(self.role, Role::Instantiates(_));
        let is_exported = flags & DEVICE_LAUNCH != 0 || !is_new && graphs::is_exported(first);
        let status = if is_exported {
            self.report_nodes(&nodes, Kind::Exported, run)
        } else {
            unless_wanted(&mut *run).unwrap_or_else(|| self.report_nodes(&nodes, Kind::Query, run))
        };
        match self.role {
            _ if status != SUCCESS => {}
            Role::ChangesExecutableNode(_) => graphs::change_nodes(first, nodes),
            Role::UpdatesExecutable => graphs::set_executable(first, nodes, is_exported),
            // SAFETY: see the type. The driver has written the new graph.
            _ => graphs::set_executable(unsafe { read(first) }.unwrap_or(0), nodes, is_exported),
        }
        status
    }
}

/// Lends this thread's buffer of words, so that a call need not allocate.
fn with_empty_reach<R>(body: impl FnOnce(&mut Reach) -> R) -> R {
    thread_local!(static WORDS: Cell<Vec<u64>> = const { Cell::new(Vec::new()) });
    // A thread that is ending has no buffer any more.
    let mut words = WORDS.try_with(Cell::take).unwrap_or_default();
    words.clear();
    let mut reach = Reach { words, is_unknown: false };
    let result = body(&mut reach);
    let _ = WORDS.try_with(|words| words.set(reach.words));
    result
}
