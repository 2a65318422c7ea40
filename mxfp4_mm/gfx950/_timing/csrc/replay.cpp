// Replays the trace of one die's workgroups. Waves and load paths are agents that act in order of
// time. A wave issues in order; what it must wait for is logged, with the cause, on one CU.
#include "load_path.h"

namespace {

constexpr int VECTOR_COUNTER = 64, LDS_COUNTER = 16;

// When the last N of a wave's operations finish, which they do in order.
template <int N> struct Counter {
  Time finish[N];
  i64 issued, known;

  void finishes(Time time) {
    finish[known % N] = max(time, finish[(known + N - 1) % N]);
    ++known;
  }
  // When at most `left` are outstanding, or NEVER if that is not known yet.
  Time falls_to(int left) {
    i64 needed = issued - left;
    return needed <= 0 ? 0 : needed > known ? NEVER : finish[(needed - 1) % N];
  }
};

struct Wave {
  int cu, simd, number;  // the number is its place in the trace
  int next, run_end;     // instructions
  i64 run, access;
  Time time;
  Counter<VECTOR_COUNTER> vector_memory;
  Counter<LDS_COUNTER> lds;
  int sent[VECTOR_COUNTER];  // the instruction behind each of the vector counter's operations
  Time scalar_memory;
  bool has_stored;
  Time last_atomic;  // that followed a store of its workgroup, and so may announce a result
  Time last_poll;    // the answer to its latest load, if that was of what others write through
  Cause scalar_cause;
  int allowed;  // the value of the vector counter that a blocked wave waits for
  enum { RUNNING, AT_COUNTER, IN_QUEUE, AT_BARRIER, ENDED } state;
};

struct Simd {
  Port vector, scalar, matrix;
  int waves;
};

struct ComputeUnit {
  Simd simds[SIMDS_PER_CU];
  LoadPath path;
  Port lds;
  Time lds_queues[SIMDS_PER_CU / 2][LDS_QUEUE];  // a pair of SIMDs shares one
  i64 lds_issued[SIMDS_PER_CU / 2];
  Cache<128, 4> scalar_cache;
  int workgroups, next_simd;
  i64 events;
  Time end;
};

class Die {
  const Costs& costs;
  const Job& job;
  Event* log;
  const int places;  // for workgroups; place p is on CU p % CUS_PER_DIE
  const int first_path;  // waves are the agents below this, and load paths those from it on
  Memory memory{costs, job};
  Array<ComputeUnit> cus{CUS_PER_DIE};
  Array<Wave> waves{first_path};
  Array<Time> code_ready{i64(CUS_PER_DIE / 2) * job.code_lines};
  Agenda agenda{first_path + CUS_PER_DIE};
  Port dispatcher;
  int dispatched = 0;
  Time last_arrival = 0, longest_tail = 0;
  Time last_write_through = 0, longest_polled_tail = 0;

 public:
  Die(const Costs& costs, const Job& job, Event* log)
      : costs(costs), job(job), log(log),
        places(min<i64>(job.workgroups, job.workgroups_per_cu * CUS_PER_DIE)),
        first_path(places * job.waves_each) {}

  void run(Outcome& outcome) {
    for (int place = 0; place < places; ++place) dispatch(place, 0);
    for (Time now; (now = agenda.next_time()) != NEVER;) {
      int agent = agenda.take();
      if (agent < first_path) advance(waves[agent]);
      else serve(agent - first_path, now);
    }
    summarise(outcome);
  }

 private:
  int agent_of(Wave& wave) { return &wave - &waves[0]; }

  void dispatch(int place, Time now) {
    int number = dispatched++, cu_number = place % CUS_PER_DIE;
    ComputeUnit& cu = cus[cu_number];
    ++cu.workgroups;
    for (int index = 0; index < job.waves_each; ++index) {
      Wave& wave = waves[place * job.waves_each + index] = Wave{};
      wave.cu = cu_number;
      wave.simd = emptiest_simd(cu);
      wave.number = number * job.waves_each + index;
      wave.run = job.waves[wave.number].run;
      wave.access = job.waves[wave.number].access;
      wave.time = now;
      next_run(wave);
      spend(wave, DISPATCH, dispatcher.reserve(now, costs.dispatch) + costs.dispatch);
      agenda.add(wave.time, agent_of(wave));
    }
  }

  int emptiest_simd(ComputeUnit& cu) {
    int best = cu.next_simd;
    for (int step = 1; step < SIMDS_PER_CU; ++step) {
      int simd = (cu.next_simd + step) % SIMDS_PER_CU;
      if (cu.simds[simd].waves < cu.simds[best].waves) best = simd;
    }
    ++cu.simds[best].waves;
    cu.next_simd = (best + 1) % SIMDS_PER_CU;
    return best;
  }

  void next_run(Wave& wave) {
    const Run& run = job.runs[wave.run++];
    wave.next = run.start, wave.run_end = run.end;
  }

  // Moves the wave's clock on, and lays the time to its next instruction.
  void spend(Wave& wave, Cause cause, Time until, int awaited = -1) {
    if (until <= wave.time) return;
    i64 index = cus[wave.cu].events++;
    if (wave.cu == job.logged_cu)
      log[index] = {wave.time, until, wave.number, wave.simd, wave.next, cause, awaited};
    wave.time = until;
  }

  void advance(Wave& wave) {
    Simd& simd = cus[wave.cu].simds[wave.simd];
    for (;;) {
      const Operation& operation = job.code[wave.next];
      // A wave that has its SIMD to itself can compute ahead of the others.
      bool alone = simd.waves == 1 && operation.kind <= MATRIX;
      if ((!alone && gives_way(wave)) || !issue(wave, simd, operation)) return;
      step(wave);
    }
  }

  bool gives_way(Wave& wave) {
    if (wave.time <= agenda.next_time()) return false;
    agenda.add(wave.time, agent_of(wave));
    return true;
  }

  void step(Wave& wave) {
    const Operation& last = job.code[wave.next];
    if (wave.next + 1 < wave.run_end) {
      ++wave.next;
    } else {
      if (job.runs[wave.run].start != wave.run_end) spend(wave, BRANCH, wave.time + costs.branch);
      next_run(wave);
    }
    const Operation& operation = job.code[wave.next];
    if (operation.straddles) spend(wave, FETCH, wave.time + costs.straddle);
    if (operation.code_line != last.code_line) {
      Time& ready = code_ready[i64(wave.cu / 2) * job.code_lines + operation.code_line];
      if (!ready) ready = wave.time + costs.code_miss;
      spend(wave, FETCH, ready);
    }
  }

  // False if the wave has stopped, and something else must wake it.
  bool issue(Wave& wave, Simd& simd, const Operation& operation) {
    switch (operation.kind) {
      case IDLE: spend(wave, NOP, wave.time + operation.count * costs.issue); return true;
      case SCALAR: return use(wave, simd.scalar, SCALAR_ISSUE, costs.issue);
      case VECTOR: return use(wave, simd.vector, VECTOR_ISSUE, costs.issue);
      case TRANSCENDENTAL: return use(wave, simd.vector, VECTOR_ISSUE, costs.transcendental);
      case SCALED_CONVERT: return use(wave, simd.vector, VECTOR_ISSUE, costs.scaled_convert);
      case MATRIX:
        spend(wave, MATRIX_BUSY, simd.matrix.free_at);
        if (simd.waves > 1 && gives_way(wave)) return false;
        simd.matrix.reserve(max(wave.time, simd.vector.free_at), operation.count * costs.issue);
        spend(wave, SIMD_BUSY, simd.vector.reserve(wave.time, costs.matrix_issue));
        spend(wave, MATRIX_ISSUE, wave.time + costs.issue);
        return true;
      case LDS: use_lds(wave, access_of(wave)); return true;
      case SCALAR_LOAD:
        if (const Access* access = access_of(wave)) load_scalars(wave, access->line);
        return use(wave, simd.scalar, SCALAR_ISSUE, costs.issue);
      case WAIT:
        if (!wait(wave, operation.vector_count, operation.count)) return false;
        spend(wave, SCALAR_ISSUE, wave.time + costs.issue);
        return true;
      case BARRIER: stop(wave, Wave::AT_BARRIER); return false;
      case END:
        if (wait(wave, 0, 0) && !gives_way(wave)) stop(wave, Wave::ENDED);
        return false;
      default: return send(wave, operation);
    }
  }

  bool use(Wave& wave, Port& port, Cause cause, Time length) {
    spend(wave, SIMD_BUSY, port.reserve(wave.time, length));
    spend(wave, cause, wave.time + length);
    return true;
  }

  const Access* access_of(Wave& wave) {
    return job.code[wave.next].addressed ? &job.accesses[wave.access++] : nullptr;
  }

  // A permute has no addresses, but goes through the LDS all the same.
  void use_lds(Wave& wave, const Access* access) {
    ComputeUnit& cu = cus[wave.cu];
    Time length = access ? access->weight : costs.issue;
    Time& place = cu.lds_queues[wave.simd / 2][cu.lds_issued[wave.simd / 2]++ % LDS_QUEUE];
    spend(wave, LDS_BUSY, max(place, wave.lds.falls_to(LDS_COUNTER - 1)));
    place = cu.lds.reserve(wave.time, length) + length;
    ++wave.lds.issued;
    wave.lds.finishes(place + costs.lds_latency);
    spend(wave, MEMORY_ISSUE, wave.time + costs.issue);
  }

  void load_scalars(Wave& wave, i64 line) {
    bool is_tensor = job.tensors[line >> TENSOR_SHIFT].size;
    auto& cache = cus[wave.cu].scalar_cache;
    auto* entry = cache.find(line);
    if (!entry) {
      Time ready = is_tensor ? memory.read(line, 0, wave.time) : wave.time + costs.argument_latency;
      entry = cache.insert(line, ready);
    }
    wave.scalar_memory = max(wave.scalar_memory, max(entry->ready, wave.time + costs.scalar_latency));
    wave.scalar_cause = is_tensor ? LOAD_WAIT : ARGUMENT_WAIT;
  }

  // Whether the vector counter's fall to `left` is known. If so the wave has waited for it.
  bool wait_for_memory(Wave& wave, int left) {
    Time time = wave.vector_memory.falls_to(left);
    if (time == NEVER) {
      wave.state = Wave::AT_COUNTER, wave.allowed = left;
      return false;
    }
    if (time <= wave.time) return true;
    // The blame goes to the oldest operation that ends so late: those behind it only queued.
    while (left < VECTOR_COUNTER - 1 && wave.vector_memory.falls_to(left + 1) == time) ++left;
    int awaited = wave.sent[(wave.vector_memory.issued - left - 1) % VECTOR_COUNTER];
    int kind = job.code[awaited].kind;
    Cause cause = kind == LOAD     ? LOAD_WAIT
                  : kind == STORE  ? STORE_WAIT
                  : kind == ATOMIC ? ATOMIC_WAIT
                                   : FENCE_WAIT;
    spend(wave, cause, time, awaited);
    return true;
  }

  bool wait(Wave& wave, int vector_count, int other_count) {
    if (other_count == 0) spend(wave, wave.scalar_cause, wave.scalar_memory);
    if (other_count >= 0) spend(wave, LDS_WAIT, wave.lds.falls_to(other_count));
    return vector_count < 0 || wait_for_memory(wave, vector_count);
  }

  bool send(Wave& wave, const Operation& operation) {
    if (!wait_for_memory(wave, VECTOR_COUNTER - 2) || gives_way(wave)) return false;
    LoadPath& path = cus[wave.cu].path;
    path.at(path.tail++) = {agent_of(wave), &operation, access_of(wave)};
    wave.sent[wave.vector_memory.issued++ % VECTOR_COUNTER] = wave.next;
    if (!path.scheduled) agenda.add(max(wave.time, path.addresses.free_at), first_path + wave.cu);
    path.scheduled = true;
    if (path.tail - path.head > REQUEST_QUEUE) {
      wave.state = Wave::IN_QUEUE;
      return false;
    }
    spend(wave, MEMORY_ISSUE, wave.time + costs.issue);
    return true;
  }

  void serve(int cu, Time now) {
    LoadPath& path = cus[cu].path;
    Time start = now, answer;
    if (path.serve(costs, job, memory, now, answer)) {
      Request& request = path.at(path.head++);
      Wave& owner = waves[request.wave];
      owner.vector_memory.finishes(answer);
      note_hand_over(owner, request, answer);
      if (owner.state == Wave::AT_COUNTER && owner.vector_memory.falls_to(owner.allowed) != NEVER)
        wake(owner);
      if (path.tail - path.head >= REQUEST_QUEUE) {
        Wave& admitted = waves[path.at(path.head + REQUEST_QUEUE - 1).wave];
        spend(admitted, QUEUE_FULL, start);
        spend(admitted, MEMORY_ISSUE, admitted.time + costs.issue);
        step(admitted);
        wake(admitted);
      }
    }
    path.scheduled = path.head < path.tail;
    if (path.scheduled) agenda.add(now, first_path + cu);
  }

  void note_hand_over(Wave& wave, const Request& request, Time answer) {
    const Operation& operation = *request.operation;
    if (!request.access || !request.access->line) return;
    bool coherent = operation.policy & AGENT_SCOPE;
    if (operation.kind == LOAD) {
      bool polls = coherent && job.tensors[request.access->line >> TENSOR_SHIFT].written;
      wave.last_poll = polls ? answer : 0;
    } else if (operation.kind == STORE) {
      wave.has_stored = true;
      if (coherent && !wave.last_poll) last_write_through = max(last_write_through, answer);
    } else if (operation.returns) {
      Wave* first = &waves[agent_of(wave) / job.waves_each * job.waves_each];
      for (Wave* other = first; other < first + job.waves_each; ++other)
        if (other->has_stored) wave.last_atomic = answer;
    }
  }

  void wake(Wave& wave) {
    wave.state = Wave::RUNNING;
    agenda.add(wave.time, agent_of(wave));
  }

  // A barrier waits for the waves that have not ended, and a workgroup's place for all of them.
  void stop(Wave& wave, decltype(Wave::state) state) {
    wave.state = state;
    cus[wave.cu].simds[wave.simd].waves -= state == Wave::ENDED;
    int place = agent_of(wave) / job.waves_each, ended = 0;
    Wave *first = &waves[place * job.waves_each], *last = first + job.waves_each;
    Time latest = 0, atomic = 0, poll = 0;
    for (Wave* other = first; other < last; ++other) {
      if (other->state != Wave::AT_BARRIER && other->state != Wave::ENDED) return;
      ended += other->state == Wave::ENDED;
      latest = max(latest, other->time), atomic = max(atomic, other->last_atomic);
      poll = max(poll, other->last_poll);
    }
    for (Wave* other = first; other < last; ++other) {
      if (other->state == Wave::ENDED) continue;
      spend(*other, BARRIER_WAIT, latest + costs.barrier);
      step(*other);
      wake(*other);
    }
    if (ended < job.waves_each) return;
    cus[wave.cu].end = max(cus[wave.cu].end, latest);
    if (atomic) {
      last_arrival = max(last_arrival, atomic);
      longest_tail = max(longest_tail, latest - atomic);
    }
    if (poll) longest_polled_tail = max(longest_polled_tail, latest - poll);
    if (dispatched < job.workgroups) dispatch(place, latest);
  }

  void summarise(Outcome& outcome) {
    int busiest = 0;
    for (int cu = 1; cu < CUS_PER_DIE; ++cu)
      if (cus[cu].end > cus[busiest].end) busiest = cu;
    ComputeUnit& cu = cus[busiest];
    outcome.waves_end = cu.end;
    // Which workgroup came last to a counter was chance in the trace. On the chip, the work that
    // follows falls to the one that really does.
    outcome.handed_over = max(cu.end, last_arrival + longest_tail);
    // Nor does the trace say how long a wave would have polled. It cannot see a store before that
    // has landed, and a poll that just misses it may go all the way to memory.
    if (longest_polled_tail) {
      Time seen = last_write_through + costs.memory_latency;
      outcome.handed_over = max(outcome.handed_over, seen + longest_polled_tail);
    }
    outcome.end = memory.flush(outcome.handed_over);
    outcome.cu = busiest, outcome.events = cu.events, outcome.workgroups = cu.workgroups;
    for (Simd& simd : cu.simds) {
      outcome.vector_busy = max(outcome.vector_busy, simd.vector.busy);
      outcome.scalar_busy = max(outcome.scalar_busy, simd.scalar.busy);
      outcome.matrix_busy = max(outcome.matrix_busy, simd.matrix.busy);
    }
    outcome.lds_busy = cu.lds.busy;
    outcome.l1_busy = cu.path.addresses.busy;
    outcome.window_busy = cu.path.window_busy;
    outcome.l2_busy = memory.l2_port.busy;
    outcome.last_level_busy = memory.fabric.busy;
    outcome.memory_busy = memory.dram.busy;
    outcome.write_busy = memory.writes.busy;
    outcome.l2_requests = memory.requests, outcome.l2_misses = memory.misses;
  }
};

}  // namespace

// `log` has room for the events of `job->logged_cu`, as an earlier replay counted them.
extern "C" void replay(const Costs* costs, const Job* job, Outcome* outcome, Event* log) {
  Die(*costs, *job, log).run(*outcome);
}
