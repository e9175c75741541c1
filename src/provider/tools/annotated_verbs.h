// Under Valgrind or ThreadSanitizer, posting and polling also tell the tool what the NIC does:
// which bytes it writes, and which threads a completion orders. The functions here wrap whichever
// functions an object has, so each is called last. Without such a tool they change nothing.
#pragma once

#include <infiniband/verbs.h>

#include <memory>

namespace urnic::provider {

class Context;
struct Cq;
struct Mr;
struct Qp;

namespace tools {

// What is kept for an object while its functions are wrapped. Otherwise the pointer is null.
struct ContextNotes;
struct CqNotes;
struct QpNotes;

void annotate(Context& context);
void annotate(Cq& cq);
void annotate(Qp& qp);
void annotate(ibv_wq& wq);

void note_destination(Qp& qp, uint32_t qp_number);
/// Also for a region that has been registered again.
void note_region(const Mr& mr);
void forget_region(const Mr& mr);

}  // namespace tools
}  // namespace urnic::provider
