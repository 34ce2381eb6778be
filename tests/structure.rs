//! Imports in `src/` run one way: between files, inside each folder, and down the list of layers.
//!
//! A file depends on the file that defines an item that it names, whichever re-export leads there.
//! Code under `#[cfg(test)]` does not count.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::punctuated::Punctuated;
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, Expr, Item, Token, UseTree, Visibility};

/// The order that `src/lib.rs` states. `sim` is absent because only tests may compile it.
const LAYERS: [&str; 11] =
    ["tool", "ffi", "adxl", "engine", "peer", "link", "directory", "flow", "memory", "wire", "base"];

/// A path's segments. Those of a module begin below `crate`.
type Names = Vec<String>;
/// For each node, the nodes that it uses, each with one import as evidence.
type Graph = BTreeMap<String, BTreeMap<String, String>>;

#[derive(Default)]
struct Module {
    file: String,
    defined: BTreeSet<String>,
    imported: BTreeMap<String, Names>,
    globs: Vec<Names>,
    used: BTreeSet<Names>,
    children: Vec<syn::ItemMod>,
}

impl Module {
    fn import(&mut self, mut path: Names, tree: &UseTree, is_reexport: bool) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(path, &step.tree, is_reexport);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(path.clone(), tree, is_reexport));
            }
            UseTree::Glob(_) => return self.globs.push(path),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        if name != "self" {
            path.push(name.to_string());
        }
        if !is_reexport {
            self.used.insert(path.clone());
        }
        self.imported.insert(alias.unwrap_or_else(|| path[path.len() - 1].clone()), path);
    }
}

impl VisitMut for Module {
    fn visit_item_mut(&mut self, item: &mut Item) {
        let (attributes, name) = match &*item {
            Item::Const(item) => (&item.attrs, Some(&item.ident)),
            Item::Enum(item) => (&item.attrs, Some(&item.ident)),
            Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
            Item::Impl(item) => (&item.attrs, None),
            Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
            Item::Mod(item) => (&item.attrs, None),
            Item::Static(item) => (&item.attrs, Some(&item.ident)),
            Item::Struct(item) => (&item.attrs, Some(&item.ident)),
            Item::Trait(item) => (&item.attrs, Some(&item.ident)),
            Item::Type(item) => (&item.attrs, Some(&item.ident)),
            Item::Union(item) => (&item.attrs, Some(&item.ident)),
            Item::Use(item) => (&item.attrs, None),
            _ => return visit_mut::visit_item_mut(self, item),
        };
        if attributes.iter().any(is_for_tests) {
            return;
        }
        self.defined.extend(name.map(ToString::to_string));
        match item {
            Item::Mod(child) => self.children.push(child.clone()),
            Item::Use(item) => self.import(Vec::new(), &item.tree, item.vis != Visibility::Inherited),
            _ => visit_mut::visit_item_mut(self, item),
        }
    }

    fn visit_path_mut(&mut self, path: &mut syn::Path) {
        self.used.insert(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit_mut::visit_path_mut(self, path);
    }

    fn visit_macro_mut(&mut self, call: &mut syn::Macro) {
        self.visit_path_mut(&mut call.path);
        let arguments = call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated);
        arguments.unwrap_or_default().iter_mut().for_each(|argument| self.visit_expr_mut(argument));
    }
}

fn is_for_tests(attribute: &Attribute) -> bool {
    let Ok(condition) = attribute.meta.require_list().map(|list| list.tokens.to_string()) else {
        return false;
    };
    attribute.path().is_ident("cfg") && (condition == "test" || condition.starts_with("all (test ,"))
}

#[derive(Default)]
struct Crate(BTreeMap<Names, Module>);

impl Crate {
    /// Reads a module, from its file unless its `items` are inline, and then the modules below it.
    fn load(&mut self, at: Names, file: String, items: Option<Vec<Item>>) {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        let parse =
            || syn::parse_file(&std::fs::read_to_string(source.join(&file)).expect(&file)).expect(&file);
        let mut module = Module { file: file.clone(), ..Module::default() };
        items.unwrap_or_else(|| parse().items).iter_mut().for_each(|item| module.visit_item_mut(item));
        for child in module.children.drain(..).filter(|child| child.ident != "internal") {
            let at = [&at[..], &[child.ident.to_string()]].concat();
            let stem = at.join("/");
            match child.content {
                Some((_, items)) => self.load(at, file.clone(), Some(items)),
                None if source.join(&stem).join("mod.rs").exists() => {
                    self.load(at, format!("{stem}/mod.rs"), None)
                }
                None => self.load(at, format!("{stem}.rs"), None),
            }
        }
        self.0.insert(at, module);
    }

    /// The module that defines what `path` means in module `at`, and the item's name unless it is that module.
    /// It looks through at most `globs` globs in a row, because they may import each other.
    fn resolve(&self, at: &[String], path: &[String], globs: u8) -> Option<(Names, Option<String>)> {
        let Some((name, rest)) = path.split_first() else { return Some((at.to_vec(), None)) };
        let (module, child) = (&self.0[at], [at, &path[..1]].concat());
        match name.as_str() {
            "crate" => self.resolve(&[], rest, globs),
            "super" => self.resolve(&at[..at.len() - 1], rest, globs),
            "self" => self.resolve(at, rest, globs),
            // A function may share its module's name, but nothing follows a function in a path.
            _ if !rest.is_empty() && self.0.contains_key(&child) => self.resolve(&child, rest, globs),
            _ if module.defined.contains(name) => Some((at.to_vec(), Some(name.clone()))),
            _ => match module.imported.get(name) {
                Some(import) if import[0] != *name => self.resolve(at, &[import, rest].concat(), globs),
                Some(import) if self.0.contains_key(&child) => self.resolve(&child, &import[1..], globs),
                _ if self.0.contains_key(&child) => Some((child, None)),
                _ if globs == 0 => None,
                _ => module.globs.iter().find_map(|glob| {
                    let (source, None) = self.resolve(at, glob, 0)? else { return None };
                    self.resolve(&source, path, globs - 1)
                }),
            },
        }
    }
}

fn imports() -> Graph {
    let (mut weir, mut graph) = (Crate::default(), Graph::new());
    weir.load(Vec::new(), "lib.rs".into(), None);
    for (at, module) in &weir.0 {
        for (home, item) in
            module.used.iter().chain(&module.globs).filter_map(|path| weir.resolve(at, path, 3))
        {
            let (from, to) = (&module.file, &weir.0[&home].file);
            if let Some(item) = item.filter(|_| from != to) {
                graph
                    .entry(from.clone())
                    .or_default()
                    .insert(to.clone(), format!("{from} uses {item} of {to}"));
            }
        }
    }
    graph
}

/// The shortest way from `start` back to itself, as the evidence for each step.
fn cycle_through<'a>(graph: &'a Graph, start: &'a String) -> Option<Vec<&'a str>> {
    let mut seen = BTreeSet::new();
    let mut ways = std::collections::VecDeque::from([(start, Vec::new())]);
    while let Some((node, way)) = ways.pop_front() {
        for (next, evidence) in graph.get(node).into_iter().flatten() {
            let way = [&way[..], &[evidence.as_str()]].concat();
            if next == start {
                return Some(way);
            }
            if seen.insert(next) {
                ways.push_back((next, way));
            }
        }
    }
    None
}

fn assert_no_cycle(graph: &Graph) {
    let mut cycles = BTreeMap::new();
    for cycle in graph.keys().filter_map(|start| cycle_through(graph, start)) {
        // Each of its members finds the same cycle.
        cycles
            .entry(BTreeSet::from_iter(cycle.clone()))
            .or_insert(format!("cycle: {}", cycle.join("\n       ")));
    }
    assert!(cycles.is_empty(), "\n{}", Vec::from_iter(cycles.into_values()).join("\n"));
}

#[test]
fn files_form_no_cycle() {
    assert_no_cycle(&imports());
}

#[test]
fn the_children_of_a_folder_form_no_cycle() {
    let mut children = Graph::new();
    for (from, uses) in imports() {
        for (to, evidence) in uses {
            let shared = from.split('/').zip(to.split('/')).take_while(|(a, b)| a == b).count();
            let child = |file: &str| Vec::from_iter(file.split('/').take(shared + 1)).join("/");
            children.entry(child(&from)).or_default().insert(child(&to), evidence);
        }
    }
    assert_no_cycle(&children);
}

#[test]
fn imports_run_down_the_layers() {
    let depth = |file: &str| {
        let layer = LAYERS.iter().position(|layer| file.split('/').next() == Some(layer));
        layer.unwrap_or_else(|| panic!("{file} is in no layer"))
    };
    for (from, uses) in imports() {
        for (to, evidence) in uses {
            assert!(depth(&from) <= depth(&to), "{evidence}, which lies above it");
        }
    }
}
