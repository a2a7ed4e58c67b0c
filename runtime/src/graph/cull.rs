//! Finds the tasks that no result depends on.

use fixedbitset::FixedBitSet;

use super::Graph;

impl Graph {
    /// For each stage, whether it is an end of the graph: kept, or read by no other stage.
    pub(crate) fn ends(&self) -> Vec<bool> {
        let mut ends = vec![true; self.nodes.len()];
        for (id, stage) in self.stages().enumerate() {
            let read = stage.inputs.iter().map(|(port, _)| port.stage.index());
            read.filter(|&read| read != id).for_each(|read| ends[read] = false);
        }
        self.kept.iter().for_each(|port| ends[port.stage.index()] = true);
        ends
    }

    /// For each stage, the tasks that must run or be restored, or `None` for all of them. Edges are followed one
    /// by one only where a wiring leaves some producer out.
    pub(crate) fn needed(&self) -> Vec<Option<FixedBitSet>> {
        let mut needed: Vec<_> =
            self.ends().into_iter().map(|end| (!end).then(FixedBitSet::new)).collect();
        for (id, node) in self.nodes.iter().enumerate().rev() {
            let tasks = node.stage.tasks;
            let inputs = || node.stage.inputs.iter().map(|(port, _)| port.stage).zip(&node.edges);
            let (earlier, [own, ..]) = needed.split_at_mut(id) else { unreachable!() };
            if let Some(set) = own {
                set.grow(tasks as usize);
                let loops: Vec<_> = inputs().filter(|(stage, _)| stage.index() == id).collect();
                for task in (0..if loops.is_empty() { 0 } else { tasks }).rev() {
                    if set.contains(task as usize) && !node.saved.contains(task as usize) {
                        let edges = loops.iter().filter_map(|(_, edges)| edges.as_ref());
                        set.extend(edges.flat_map(|e| e.producers.of(task)).map(|t| t as usize));
                    }
                }
            }
            own.take_if(|set| set.is_full());

            let runs = |&task: &u32| {
                own.as_ref().is_none_or(|set| set.contains(task as usize))
                    && !node.saved.contains(task as usize)
            };
            let all_run = own.is_none() && node.saved.is_clear();
            for (stage, edges) in inputs().filter(|(stage, _)| stage.index() != id) {
                let read = &mut earlier[stage.index()];
                match (edges, read.as_mut()) {
                    (_, None) => {}
                    (None, _) if !(0..tasks).any(|task| runs(&task)) => {}
                    (None, _) => *read = None,
                    (Some(edges), _) if all_run && edges.consumers.is_total() => *read = None,
                    (Some(edges), Some(set)) => {
                        set.grow(self.stage(stage).tasks as usize);
                        let reads = (0..tasks).filter(runs).flat_map(|t| edges.producers.of(t));
                        set.extend(reads.map(|task| task as usize));
                    }
                }
            }
        }
        needed
    }
}
