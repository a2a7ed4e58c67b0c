//! Pictures of a graph, as DOT and as SVG.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;

use layout::backends::svg::SVGWriter;
use layout::core::{base::Orientation, color::Color, style::StyleAttr};
use layout::std_shapes::render::get_shape_size;
use layout::std_shapes::shapes::{Arrow, Element, ShapeKind};
use layout::topo::layout::VisualGraph;

use super::{Graph, TaskKey};
use crate::error::catch_panic;
use crate::{Error, OutputFile, Result};

/// A graph with more tasks or edges than these is drawn by stage.
const TASKS_MAX: usize = 100;
const EDGES_MAX: usize = 250;
/// Laying out more boxes than this takes too long.
const BOXES_MAX: usize = 400;
const FILLS: [u32; 6] = [0xd6e9f8, 0xfde4c8, 0xd9f0d3, 0xe9dcf2, 0xfbd9dc, 0xf5f0c4];

/// Boxes, each with its text and its colour, and arrows between them.
#[derive(Default)]
struct Picture {
    boxes: Vec<(String, u32)>,
    arrows: BTreeSet<(usize, usize)>,
}

impl Picture {
    fn add(&mut self, name: &str, detail: &str) -> usize {
        let colour = FILLS[xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as usize % FILLS.len()];
        self.boxes.push((format!("{}{detail}", name.replace(char::is_control, " ")), colour));
        self.boxes.len() - 1
    }

    fn by_task(graph: &Graph) -> Option<Self> {
        let (mut picture, mut places) = (Self::default(), BTreeMap::new());
        for task in graph.tasks() {
            let stage = graph.stage(task.key.stage);
            let numbered = stage.tasks > 1 && stage.kernel.label(task.key.index).is_none();
            let place = picture.add(
                task.name(),
                &if numbered { format!("\n#{}", task.key.index) } else { String::new() },
            );
            places.insert(task.key, place);
            for dependency in task.dependencies() {
                picture.arrows.insert((*places.get(&dependency)?, place));
            }
            if places.len() > TASKS_MAX || picture.arrows.len() > EDGES_MAX {
                return None;
            }
        }
        Some(picture)
    }

    /// A box for each stage, or for each function of a stage whose tasks have names of their own.
    fn by_stage(graph: &Graph) -> Self {
        let (mut counts, mut arrows) = (BTreeMap::new(), BTreeSet::new());
        let group = |key: TaskKey| (key.stage, graph.task(key).name());
        for (id, stage) in
            (0..).map(super::StageId).zip(graph.stages()).filter(|(_, stage)| stage.tasks > 0)
        {
            let key = |index| TaskKey { stage: id, index };
            let first = |stage| group(TaskKey { stage, index: 0 });
            if stage.kernel.label(0).is_none() {
                counts.insert(first(id), stage.tasks);
                for (at, (port, _)) in stage
                    .inputs
                    .iter()
                    .enumerate()
                    .filter(|(_, (port, _))| graph.stage(port.stage).tasks > 0)
                {
                    let named = graph.stage(port.stage).kernel.label(0).is_some();
                    match graph.nodes[id.index()].edges[at].as_ref().filter(|_| named) {
                        Some(edges) => {
                            let reads = (0..stage.tasks).flat_map(|task| edges.producers.of(task));
                            arrows.extend(reads.map(|index| {
                                (group(TaskKey { stage: port.stage, index }), first(id))
                            }));
                        }
                        None => _ = arrows.insert((first(port.stage), first(id))),
                    }
                }
                continue;
            }
            for key in (0..stage.tasks).map(key) {
                *counts.entry(group(key)).or_default() += 1;
                arrows.extend(graph.task(key).dependencies().map(|read| (group(read), group(key))));
            }
        }
        let mut picture = Self::default();
        let mut place = |(group, count): ((_, &str), u32)| {
            picture.add(group.1, &format!("\n{count} task{}", if count == 1 { "" } else { "s" }))
        };
        let places: BTreeMap<_, _> =
            counts.into_iter().map(|entry| (entry.0, place(entry))).collect();
        picture.arrows = arrows.iter().map(|(from, to)| (places[from], places[to])).collect();
        picture
    }

    fn of(graph: &Graph) -> Self {
        Self::by_task(graph).unwrap_or_else(|| Self::by_stage(graph))
    }
}

impl Graph {
    /// The graph in Graphviz's language: by task if it has up to 100, and else by stage.
    pub fn to_dot(&self) -> String {
        let picture = Picture::of(self);
        let mut dot =
            String::from("digraph tidemill {\n  node [shape=box, style=\"filled,rounded\"];\n");
        for (at, (text, colour)) in picture.boxes.iter().enumerate() {
            let text = text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            writeln!(dot, "  n{at} [label=\"{text}\", fillcolor=\"#{colour:06x}\"];")
                .expect("a string grows");
        }
        dot.extend(picture.arrows.iter().map(|(from, to)| format!("  n{from} -> n{to};\n")));
        dot + "}\n"
    }

    /// The picture that [`to_dot`](Self::to_dot) describes, as SVG. It needs no Graphviz.
    ///
    /// # Errors
    /// If it would have more than 400 boxes.
    pub fn to_svg(&self) -> Result<String> {
        let mut picture = Picture::of(self);
        if picture.boxes.len() > BOXES_MAX {
            let count = picture.boxes.len();
            return Err(Error::invalid(format_args!(
                "{count} stages are too many to lay out; write DOT instead"
            )));
        }
        if picture.boxes.is_empty() {
            picture.add("no tasks", "");
        }
        catch_panic(|| {
            let mut drawing = VisualGraph::new(Orientation::TopToBottom);
            let mut add = |(text, colour): &(String, u32)| {
                let (shape, across) = (ShapeKind::new_box(text), Orientation::LeftToRight);
                let look = StyleAttr::new(
                    Color::new(0x556270ff),
                    1,
                    Some(Color::new(colour << 8 | 0xff)),
                    6,
                    14,
                );
                let mut size = get_shape_size(across, &shape, look.font_size, false);
                // The library takes every letter to be as wide as it is high.
                size.x = size.x * 0.55 + 16.0;
                drawing.add_node(Element::create(shape, look, across, size))
            };
            let nodes: Vec<_> = picture.boxes.iter().map(&mut add).collect();
            for &(from, to) in &picture.arrows {
                drawing.add_edge(Arrow::default(), nodes[from], nodes[to]);
            }
            let mut svg = SVGWriter::new();
            drawing.do_it(false, false, false, &mut svg);
            Ok(svg.finalize())
        })
    }

    /// Draws the graph to a `.svg` or a `.dot` file, replacing any that is there.
    ///
    /// # Errors
    /// If the path has another ending or cannot be written, and as for [`to_svg`](Self::to_svg).
    pub fn visualize(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let text = match path.extension().map(|extension| extension.to_ascii_lowercase()) {
            Some(extension) if extension == "svg" => self.to_svg()?,
            Some(extension) if extension == "dot" || extension == "gv" => self.to_dot(),
            _ => {
                return Err(Error::invalid(format_args!(
                    "cannot draw to {}: it must end in .svg or .dot",
                    path.display()
                )));
            }
        };
        OutputFile::write(path, true, text.as_bytes())
    }
}
