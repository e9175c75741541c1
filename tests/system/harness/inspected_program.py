"""The verbs program that test_inspection.py looks at. It makes a scene, prints what it knows of it
as JSON, and holds it until its input closes.

story       RC queue pairs on urnic0 and urnic1: some that talked, one that waits, one that gave up
crowd N     N idle queue pairs on urnic0
"""

import json
import sys
from pathlib import Path

import pyverbs.enums as e
from pyverbs.addr import AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR, MW
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

NOBODY = 0xabcde


class Side:
    def __init__(self, device):
        self.context = Context(name=device)
        self.pd = PD(self.context)
        self.cq = CQ(self.context, 64)
        self.mr = MR(self.pd, 4096, e.IBV_ACCESS_LOCAL_WRITE | e.IBV_ACCESS_REMOTE_READ)
        self.list = [SGE(self.mr.buf, 1000, self.mr.lkey)]

    def qp(self, cq=None):
        cap = QPCap(max_send_wr=8, max_recv_wr=16)
        cq = cq or self.cq
        return QP(self.pd, QPInitAttr(qp_type=e.IBV_QPT_RC, scq=cq, rcq=cq, cap=cap))

    def send(self, qp, count):
        for _ in range(count):
            qp.post_send(SendWR(num_sge=1, sg=self.list))

    def wait_for(self, status):
        while not (completions := self.cq.poll()[1]):
            pass
        assert completions[0].status == status, completions[0].status
        return completions[0]


def connect(qp, peer, peer_qp, send_psn, receive_psn=0, timeout=0):
    attr = QPAttr(port_num=1)
    route = GlobalRoute(dgid=peer.context.query_gid(1, 1), sgid_index=1)
    attr.ah_attr = AHAttr(port_num=1, is_global=1, gr=route)
    attr.dest_qp_num, attr.path_mtu = peer_qp, e.IBV_MTU_1024
    attr.sq_psn, attr.rq_psn, attr.timeout, attr.retry_cnt = send_psn, receive_psn, timeout, 2
    qp.to_rts(attr)


def story():
    left, right = Side("urnic0"), Side("urnic1")
    spare_cq, window = CQ(left.context, 4), MW(PD(left.context), e.IBV_MW_TYPE_2)
    qps = {"sender": left.qp(), "receiver": right.qp(), "waiting": left.qp(), "failed": left.qp(),
           "fresh": left.qp(spare_cq)}
    connect(qps["sender"], right, qps["receiver"].qp_num, 0xfffffe, 0x200)
    connect(qps["receiver"], left, qps["sender"].qp_num, 0x200, 0xfffffe)
    connect(qps["waiting"], right, NOBODY, 0x300)
    connect(qps["failed"], right, NOBODY, 0x400, timeout=8)
    for _ in range(5):
        qps["receiver"].post_recv(RecvWR(num_sge=1, sg=right.list))
    for _ in range(3):
        left.send(qps["sender"], 1)
        left.wait_for(e.IBV_WC_SUCCESS)
    left.send(qps["waiting"], 2)
    left.send(qps["failed"], 1)
    failure = left.wait_for(e.IBV_WC_RETRY_EXC_ERR)
    hold({**{name: qp.qp_num for name, qp in qps.items()}, "vendor_err": failure.vendor_err,
          "key": left.mr.rkey, "buffer": left.mr.buf, "window": window.rkey})


def crowd(count):
    side = Side("urnic0")
    qps = [side.qp() for _ in range(int(count))]
    hold([qp.qp_num for qp in qps])


def hold(facts):
    print(json.dumps(facts), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    Path("/proc/self/comm").write_text("scene\033[2J")
    {"story": story, "crowd": crowd}[sys.argv[1]](*sys.argv[2:])
