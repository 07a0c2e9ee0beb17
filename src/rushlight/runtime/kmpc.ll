; `parallel` does as GOMP_parallel does, on an OpenMP runtime that has only Intel's entry points.

; An ident_t, which tells the runtime where in a program's source it is called from.
@nowhere = private constant [23 x i8] c";unknown;unknown;0;0;;\00"
@location = internal global { i32, i32, i32, i32, ptr } { i32 0, i32 2, i32 0, i32 22, ptr @nowhere }

declare i32 @__kmpc_global_thread_num(ptr)
declare void @__kmpc_push_num_threads(ptr, i32, i32)
declare void @__kmpc_fork_call(ptr, i32, ptr, ...)

define void @parallel(ptr %function, ptr %argument, i32 %threads, i32 %flags) nounwind {
  %caller = call i32 @__kmpc_global_thread_num(ptr @location)
  call void @__kmpc_push_num_threads(ptr @location, i32 %caller, i32 %threads)
  call void (ptr, i32, ptr, ...) @__kmpc_fork_call(ptr @location, i32 2, ptr @member, ptr %function, ptr %argument)
  ret void
}

define internal void @member(ptr %global_id, ptr %local_id, ptr %function, ptr %argument) nounwind {
  call void %function(ptr %argument)
  ret void
}
