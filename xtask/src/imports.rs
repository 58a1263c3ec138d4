//! No source files import from each other in a circle, so each crate can be read from the bottom up.
//!
//! A file imports from another when it names an item that is defined there, through any re-exports.
//! Declaring a module or re-exporting from it does not count, and nor do a file's own tests.
//!
//! A method needs no import, so methods that are spread over files could hide a circle. In the manager's
//! crate a type therefore has its methods in its own file. Only `Manager` spreads its public API, and a
//! call on its `self` or on a `manager` counts as an import of the file that has the method.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use petgraph::algo::tarjan_scc;
use petgraph::graphmap::DiGraphMap;
use syn::visit::{self, Visit};
use syn::{
    Expr, ExprMethodCall, ImplItem, ItemImpl, ItemMod, ItemUse, Member, Type, UseTree, Visibility,
};

use crate::shell::root;
use crate::workspace::Workspace;

/// The crates outside the main workspace that have several files of their own.
const APART: [&str; 3] =
    ["benches/peers", "integrations/cubecl", "integrations/cubecl/burn-examples"];

/// The crate whose methods are checked too, and the one type whose methods may be spread.
const MANAGER: (&str, &str) = ("crates/restow", "Manager");

/// A path such as `crate::state::Core`, in parts. A module's own has no `crate`.
type Name = Vec<String>;

#[derive(Default)]
struct Module {
    file: PathBuf,
    children: Vec<String>,
    /// What each name that a `use` brings in stands for.
    uses: BTreeMap<String, Name>,
    named: BTreeSet<Name>,
    /// The types that it has `impl` blocks of no trait for.
    extended: BTreeSet<Name>,
    /// The methods that it gives the type whose methods may be spread, and those of them that it calls.
    methods: BTreeSet<String>,
    called: BTreeSet<String>,
    /// Whether the visit is within an `impl` block of that type.
    is_in_manager: bool,
}

pub(crate) fn check() -> Result<()> {
    let folders = Workspace::read()?.packages.into_iter().map(|package| package.folder);
    let folders = folders.chain(APART.map(|folder| root().join(folder)));
    let tops = folders.flat_map(|folder| ["src/lib.rs", "src/main.rs"].map(|it| folder.join(it)));
    for top in tops.filter(|top| top.exists()) {
        let checks_methods = top.starts_with(root().join(MANAGER.0));
        if let Some(circle) = circles(&top, checks_methods)?.first() {
            bail!("these files import from each other in a circle: {circle:#?}");
        }
    }
    Ok(())
}

/// The circles among the files of the crate whose top file is `top`.
fn circles(top: &Path, checks_methods: bool) -> Result<Vec<Vec<PathBuf>>> {
    let mut modules = BTreeMap::new();
    read(top.to_owned(), top.parent().context("it has no folder")?, Name::new(), &mut modules)?;
    let mut imports = DiGraphMap::<&Name, ()>::new();
    for (from, module) in &modules {
        for to in module.named.iter().filter_map(|name| home(&modules, from, name)) {
            imports.add_edge(from, to, ());
        }
        if checks_methods {
            let is_foreign = |name: &&Name| home(&modules, from, name).is_some_and(|it| it != from);
            if let Some(name) = module.extended.iter().find(is_foreign) {
                bail!(
                    "{} adds methods to {name:?}, which another file defines",
                    module.file.display()
                );
            }
            let callees = modules.iter().filter(|(_, it)| !it.methods.is_disjoint(&module.called));
            callees.for_each(|(to, _)| _ = imports.add_edge(from, to, ()));
        }
    }
    let circles = tarjan_scc(&imports).into_iter().filter(|circle| circle.len() > 1);
    Ok(circles.map(|circle| circle.iter().map(|&it| modules[it].file.clone()).collect()).collect())
}

/// Reads a module, and those that it declares, whose files are in `folder`.
fn read(file: PathBuf, folder: &Path, name: Name, all: &mut BTreeMap<Name, Module>) -> Result<()> {
    let text = fs::read_to_string(&file).with_context(|| file.display().to_string())?;
    let mut module = Module { file, ..Module::default() };
    module.visit_file(&syn::parse_file(&text)?);
    for child in &module.children {
        let folder = folder.join(child);
        let file = Some(folder.join("mod.rs")).filter(|file| file.exists());
        let name = name.iter().chain([child]).cloned().collect();
        read(file.unwrap_or(folder.with_extension("rs")), &folder, name, all)?;
    }
    all.insert(name, module);
    Ok(())
}

/// The module that defines what `from` calls `name`, unless that is another crate's.
fn home<'a>(all: &'a BTreeMap<Name, Module>, from: &Name, name: &[String]) -> Option<&'a Name> {
    let mut at = from.clone();
    for (index, part) in name.iter().enumerate() {
        let module = &all[&at];
        match (part.as_str(), module.uses.get(part)) {
            ("crate", _) => at.clear(),
            ("super", _) => drop(at.pop()),
            ("self", _) => {}
            _ if module.children.contains(part) => at.push(part.clone()),
            (_, Some(used)) if used[0] != *part => {
                return home(all, &at, &[used, &name[index + 1..]].concat());
            }
            _ if index == 0 => return None,
            _ => break,
        }
    }
    all.get_key_value(&at).map(|(name, _)| name)
}

impl Module {
    fn note_use(&mut self, mut path: Name, tree: &UseTree, is_import: bool) {
        let (last, alias) = match tree {
            UseTree::Path(it) => {
                path.push(it.ident.to_string());
                return self.note_use(path, &it.tree, is_import);
            }
            UseTree::Group(it) => {
                return it.items.iter().for_each(|it| self.note_use(path.clone(), it, is_import));
            }
            UseTree::Name(it) => (it.ident.to_string(), None),
            UseTree::Rename(it) => (it.ident.to_string(), Some(it.rename.to_string())),
            UseTree::Glob(_) => ("self".into(), None),
        };
        path.extend((last != "self").then_some(last));
        self.named.extend(is_import.then(|| path.clone()));
        self.uses.extend(alias.or(path.last().cloned()).map(|name| (name, path)));
    }
}

impl Visit<'_> for Module {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        if item.content.is_none() && item.ident != "tests" {
            self.children.push(item.ident.to_string());
        }
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.note_use(Name::new(), &item.tree, matches!(item.vis, Visibility::Inherited));
    }

    fn visit_item_impl(&mut self, item: &ItemImpl) {
        let name: Name = match &*item.self_ty {
            Type::Path(own) => {
                own.path.segments.iter().map(|part| part.ident.to_string()).collect()
            }
            _ => Name::new(),
        };
        self.is_in_manager = name.last().is_some_and(|last| last == MANAGER.1);
        if self.is_in_manager {
            self.methods.extend(item.items.iter().filter_map(|item| match item {
                ImplItem::Fn(method) => Some(method.sig.ident.to_string()),
                _ => None,
            }));
        } else {
            self.extended.extend(item.trait_.is_none().then_some(name));
        }
        visit::visit_item_impl(self, item);
        self.is_in_manager = false;
    }

    fn visit_expr_method_call(&mut self, call: &ExprMethodCall) {
        let is_on_manager = match &*call.receiver {
            Expr::Path(it) => {
                it.path.is_ident("manager") || (self.is_in_manager && it.path.is_ident("self"))
            }
            Expr::Field(it) => matches!(&it.member, Member::Named(name) if name == "manager"),
            _ => false,
        };
        self.called.extend(is_on_manager.then(|| call.method.to_string()));
        visit::visit_expr_method_call(self, call);
    }

    /// The path in `pub(super)` is no import.
    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        let name: Name = path.segments.iter().map(|part| part.ident.to_string()).collect();
        // One word is a variable, if a module has that name too.
        if name.len() > 1 || !self.children.contains(&name[0]) {
            self.named.insert(name);
        }
        visit::visit_path(self, path);
    }
}

#[cfg(test)]
mod tests {
    /// The number of circles in a crate of two files, or `None` if it is refused for its methods.
    fn circles(first: &str, second: &str) -> Option<usize> {
        let folder = tempfile::tempdir().unwrap();
        let top = "mod a; mod b; pub use {a::{A, Manager}, b::B};";
        for (file, text) in [("lib.rs", top), ("a.rs", first), ("b.rs", second)] {
            std::fs::write(folder.path().join(file), text).unwrap();
        }
        super::circles(&folder.path().join("lib.rs"), true).ok().map(|found| found.len())
    }

    #[test]
    fn a_circle_is_found_through_re_exports_but_not_through_tests() {
        for (second, found) in [
            ("pub(crate) struct B;", 0),
            ("use crate::A; pub struct B(A);", 1),
            ("pub struct B(super::a::A);", 1),
            ("pub struct B; mod tests { use crate::A; }", 0),
        ] {
            assert_eq!(
                circles("use crate::{B}; pub struct A(B);", second),
                Some(found),
                "{second}"
            );
        }
    }

    #[test]
    fn no_circle_hides_in_methods() {
        let first =
            "pub struct A; pub struct Manager; impl Manager { fn up(&self) { self.down() } }";
        for (second, found) in [
            ("use crate::A; impl A { fn more(&self) {} }", None),
            ("impl<S> super::a::A<S> {}", None),
            ("use crate::A; impl Clone for A {} pub struct B; impl B {}", Some(0)),
            ("use crate::Manager; impl Manager { fn other(&self) { self.up() } }", Some(0)),
            ("use crate::Manager; impl Manager { fn down(&self) {} }", Some(1)),
        ] {
            assert_eq!(circles(first, second), found, "{second}");
        }
    }
}
