// Written by rlserve. Do not edit it: run `rlserve compile` again.
//
//     var agent = new ${Name}.Agent(seed, id);
//     var obs = new ${Name}.Observation();
//     ${Name}.Decision decision = agent.Act(ref obs);
//
// Everything here is a struct, so a step makes no garbage. It needs .NET Standard 2.1, and no unsafe code.
using System;
using System.Runtime.InteropServices;
using System.Text;

public static class ${Name}
{
    const string Library = "${name}";

${constants}

    public enum Status
    {
${statuses}
    }

    // A call that throws this has changed nothing.
    public sealed class Error : Exception
    {
        public readonly Status Status;

        public Error(Status status) : base(Marshal.PtrToStringAnsi(Native.${name}_error(status))) { Status = status; }
    }

    [StructLayout(LayoutKind.Sequential)]
    public struct Observation
    {
${obs}
    }

    [StructLayout(LayoutKind.Sequential)]
    public struct Decision
    {
${decision}
    }

    // A copy goes on exactly as the original does. So keep an agent in an array, or in a field that is not readonly.
    [StructLayout(LayoutKind.Sequential, Size = ${agent_bytes})]
    public struct Agent
    {
        ulong seed, id;
        // The number of the next decision.
        public ulong T;
        public float Temperature, Epsilon;

        public ulong Seed => seed;

        public Agent(ulong seed, ulong id) : this() { Check(Native.${name}_init(ref this, seed, id)); }

        public Agent(ulong seed, string name) : this()
        {
            byte[] text = new UTF8Encoding(false, true).GetBytes(name + "\0");
            Check(name.IndexOf('\0') < 0 ? Native.${name}_init_named(ref this, seed, text) : Status.BadArgument);
        }

        // Starts a new episode.
        public void Reset() { Native.${name}_reset(ref this); }

        // `mask` has a byte for each discrete choice: 1 allows it, and 0 forbids it.
        public Decision Act(ref Observation obs, byte[] mask = null)
        {
            var decision = new Decision();
            Check(TryAct(ref obs, ref decision, mask));
            return decision;
        }

        // Unless it returns Ok, the agent and the decision are as they were.
        public Status TryAct(ref Observation obs, ref Decision decision, byte[] mask = null)
        {
            if (mask != null && mask.Length != Choices) throw new ArgumentException("It must have " + Choices + " bytes.", "mask");
            return Native.${name}_act(ref this, ref obs, mask, ref decision);
        }

        // Bytes that C, Python and JavaScript can restore too.
        public byte[] Snapshot()
        {
            var bytes = new byte[${snapshot_bytes}];
            Array.Resize(ref bytes, (int)Native.${name}_snapshot(ref this, bytes));
            if (bytes.Length == 0) throw new Error(Status.BadSampling);
            return bytes;
        }

        public static Agent Restore(byte[] snapshot)
        {
            var agent = new Agent();
            Check(Native.${name}_restore(ref agent, snapshot, (UIntPtr)snapshot.Length));
            return agent;
        }
    }

    // Decides for each of `agents`, in one call. One that fails is left as it was, and does not stop the others.
    // Without `statuses`, that throws afterwards. `masks` has one mask after another.
    public static void Act(Span<Agent> agents, Span<Observation> obs, Span<Decision> decisions, byte[] masks = null,
        int[] statuses = null)
    {
        int count = agents.Length;
        if (obs.Length < count || decisions.Length < count || (statuses != null && statuses.Length < count) ||
            (masks != null && masks.Length < (long)count * Choices))
            throw new ArgumentException("Each array needs room for all of the agents.");
        if (count == 0) return;
        var first = Native.${name}_act_many(ref agents[0], ref obs[0], masks, ref decisions[0], (UIntPtr)count, statuses);
        if (statuses == null) Check(first);
    }

    // Replays the policy's reference trajectory.
    public static void SelfTest() { Check(Native.${name}_self_test()); }

    static void Check(Status status)
    {
        if (status != Status.Ok) throw new Error(status);
    }
${types}
    static class Native
    {
        // A library with other structs would write past the end of these.
        static Native()
        {
            if (${name}_fingerprint() != ${fingerprint}u)
                throw new InvalidOperationException("The library ${name} does not fit ${name}.cs. Copy both again.");
        }

        [DllImport(Library)] public static extern uint ${name}_fingerprint();
        [DllImport(Library)] public static extern Status ${name}_init(ref Agent agent, ulong seed, ulong id);
        [DllImport(Library)] public static extern Status ${name}_init_named(ref Agent agent, ulong seed, byte[] name);
        [DllImport(Library)] public static extern void ${name}_reset(ref Agent agent);
        [DllImport(Library)] public static extern Status ${name}_act(ref Agent agent, ref Observation obs, byte[] mask,
            ref Decision decision);
        [DllImport(Library)] public static extern Status ${name}_act_many(ref Agent agents, ref Observation obs,
            byte[] masks, ref Decision decisions, UIntPtr count, [Out] int[] statuses);
        [DllImport(Library)] public static extern UIntPtr ${name}_snapshot(ref Agent agent, [Out] byte[] bytes);
        [DllImport(Library)] public static extern Status ${name}_restore(ref Agent agent, byte[] bytes, UIntPtr size);
        [DllImport(Library)] public static extern Status ${name}_self_test();
        [DllImport(Library)] public static extern IntPtr ${name}_error(Status status);
    }
}
