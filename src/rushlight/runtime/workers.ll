; Threads that last between calls, for a process without OpenMP. `parallel` does as GOMP_parallel does.
;
; A call hires the first workers that are free, so calls from several threads get their own. A worker
; waits for its next job by yielding for a while, and then sleeps on a lock. The threads and the locks
; are those of Python's portable PyThread functions, which need no GIL.

; The fields: whether it is hired; the job's state (0 none, 1 posted, 2 running); whether it sleeps;
; its lock, once it has started; and the job's function and argument. Each has two cache lines.
%worker = type { i64, i64, i64, ptr, ptr, ptr, [10 x i64] }
@workers = internal global [1024 x %worker] zeroinitializer, align 128

declare i32 @yield()
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i64 @PyThread_start_new_thread(ptr, ptr)

define void @parallel(ptr %function, ptr %argument, i32 %threads, i32 %flags) nounwind {
  call void @share(ptr %function, ptr %argument, i32 %threads, i64 0)
  ret void
}

; Hires one worker from number `first` on, shares the job among the rest, and waits for that worker.
define internal void @share(ptr %function, ptr %argument, i32 %threads, i64 %first) nounwind {
start:
  %wanted = icmp sgt i32 %threads, 1
  br i1 %wanted, label %look, label %alone
look:
  %k = phi i64 [%first, %start], [%next, %try]
  %next = add i64 %k, 1
  %exists = icmp ult i64 %k, 1024
  br i1 %exists, label %try, label %alone
try:
  %worker = getelementptr %worker, ptr @workers, i64 %k
  %taken = atomicrmw xchg ptr %worker, i64 1 acquire
  %is_free = icmp eq i64 %taken, 0
  br i1 %is_free, label %hired, label %look
alone:
  call void %function(ptr %argument)
  ret void
hired:
  call void @post(ptr %worker, ptr %function, ptr %argument)
  %rest = sub i32 %threads, 1
  call void @share(ptr %function, ptr %argument, i32 %rest, i64 %next)
  %state = getelementptr %worker, ptr %worker, i64 0, i32 1
  br label %withdraw
withdraw:  ; The others have covered for a worker that is late, or that could not be started.
  %outcome = cmpxchg ptr %state, i64 1, i64 0 acq_rel acquire
  %seen = extractvalue { i64, i1 } %outcome, 0
  %is_running = icmp eq i64 %seen, 2
  br i1 %is_running, label %wait, label %done
wait:
  call i32 @yield()
  br label %withdraw
done:
  store atomic i64 0, ptr %worker release, align 8
  ret void
}

define internal void @post(ptr %worker, ptr %function, ptr %argument) nounwind {
  %state = getelementptr %worker, ptr %worker, i64 0, i32 1
  %sleeps = getelementptr %worker, ptr %worker, i64 0, i32 2
  %lock_at = getelementptr %worker, ptr %worker, i64 0, i32 3
  %function_at = getelementptr %worker, ptr %worker, i64 0, i32 4
  %argument_at = getelementptr %worker, ptr %worker, i64 0, i32 5
  store ptr %function, ptr %function_at
  store ptr %argument, ptr %argument_at
  store atomic i64 1, ptr %state seq_cst, align 8
  %lock = load ptr, ptr %lock_at
  %is_new = icmp eq ptr %lock, null
  br i1 %is_new, label %allocate, label %rouse
allocate:
  %made = call ptr @PyThread_allocate_lock()
  %failed = icmp eq ptr %made, null
  br i1 %failed, label %done, label %launch
launch:
  store ptr %made, ptr %lock_at
  call i32 @PyThread_acquire_lock(ptr %made, i32 1)
  call i64 @PyThread_start_new_thread(ptr @serve, ptr %worker)
  br label %done
rouse:
  %slept = atomicrmw xchg ptr %sleeps, i64 0 seq_cst
  %is_awake = icmp eq i64 %slept, 0
  br i1 %is_awake, label %done, label %wake
wake:
  call void @PyThread_release_lock(ptr %lock)
  br label %done
done:
  ret void
}

define internal void @serve(ptr %worker) nounwind {
start:
  %state = getelementptr %worker, ptr %worker, i64 0, i32 1
  %sleeps = getelementptr %worker, ptr %worker, i64 0, i32 2
  %lock_at = getelementptr %worker, ptr %worker, i64 0, i32 3
  %function_at = getelementptr %worker, ptr %worker, i64 0, i32 4
  %argument_at = getelementptr %worker, ptr %worker, i64 0, i32 5
  %lock = load ptr, ptr %lock_at
  br label %poll
poll:
  %turn = phi i64 [0, %start], [0, %run], [%next, %idle], [0, %stay], [0, %sleep]
  %outcome = cmpxchg ptr %state, i64 1, i64 2 acq_rel acquire
  %has_job = extractvalue { i64, i1 } %outcome, 1
  br i1 %has_job, label %run, label %idle
run:
  %function = load ptr, ptr %function_at
  %argument = load ptr, ptr %argument_at
  call void %function(ptr %argument)
  store atomic i64 0, ptr %state release, align 8
  br label %poll
idle:
  call i32 @yield()
  %next = add i64 %turn, 1
  %is_patient = icmp ult i64 %turn, 2000
  br i1 %is_patient, label %poll, label %doze
doze:
  store atomic i64 1, ptr %sleeps seq_cst, align 8
  %posted = load atomic i64, ptr %state seq_cst, align 8
  %is_quiet = icmp eq i64 %posted, 0
  br i1 %is_quiet, label %sleep, label %stay
stay:  ; If the flag has gone, the caller is releasing the lock, which must then be taken.
  %flag = atomicrmw xchg ptr %sleeps, i64 0 seq_cst
  %is_roused = icmp eq i64 %flag, 0
  br i1 %is_roused, label %sleep, label %poll
sleep:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %poll
}
