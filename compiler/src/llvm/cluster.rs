//! Instructions that concern the other blocks of a cluster.

use inkwell::values::IntValue;

use super::emit::{Built, Emitter, Words, operand_list};
use crate::thread::Cluster;

impl<'c> Emitter<'c, '_> {
    pub(super) fn cluster(&self, op: Cluster, args: &[IntValue<'c>]) -> Built<Words<'c>> {
        let call = |name: &str| self.intrinsic(&format!("nvvm.{name}"), &[], args);
        match op {
            Cluster::Id => call("read.ptx.sreg.clusterid.x"),
            Cluster::Rank => call("read.ptx.sreg.cluster.ctarank"),
            // The intrinsic gives a pointer, and addresses here are words.
            Cluster::Map => self.assembly("mapa.shared::cluster.u32 $0, $1, $2;".into(), 1, 0, args, false),
            Cluster::Send { offset } => {
                let (vector, data) = match args.len() as u32 - 2 {
                    1 => (String::new(), "$2".into()),
                    words => (format!(".v{words}"), operand_list(2, words)),
                };
                let opcode = format!("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{vector}.b32");
                self.assembly(format!("{opcode} [$0+{offset}], {data}, [$1];"), 0, 0, args, true)
            }
            // A release at the cluster's scope would wait for every store to global memory. This frees a slot, and
            // publishes nothing.
            Cluster::Arrive => {
                self.intrinsic("nvvm.mbarrier.arrive.scope.cta.space.cluster", &[], &[args[0], self.word(1)])
            }
            Cluster::InitFence => call("fence.mbarrier_init.release.cluster"),
            Cluster::BarrierArrive { releases: true } => call("barrier.cluster.arrive"),
            Cluster::BarrierArrive { releases: false } => call("barrier.cluster.arrive.relaxed"),
            Cluster::BarrierWait => call("barrier.cluster.wait"),
        }
    }
}
