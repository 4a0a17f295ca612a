// Prints what hash.c prints, through the C# class, and then the bytes of garbage that its steps made.
using System;
using System.Runtime.InteropServices;

static class Hash
{
    static void Main()
    {
        Policy.SelfTest();
        var agents = new[] { new Policy.Agent(7, "player-\u00e9") };
        var obs = new Policy.Observation[1];
        var decisions = new Policy.Decision[1];
        uint random = 1, hash = 2166136261;
        long before = 0;
        for (int step = 0; step < 1000; step++)
        {
            if (step == 500) agents[0] = Policy.Agent.Restore(agents[0].Snapshot());
            if (step == 501) before = GC.GetAllocatedBytesForCurrentThread();
            for (int i = 0; i < Policy.ObsValues.Length; i++)
            {
                random = random * 1664525 + 1013904223;
                obs[0].Obs[i] = ((int)(random >> 8) - 8388608) / 8388608f;
            }
            agents[0].Temperature = step % 10 == 8 ? 0 : step % 10 == 9 ? 0.75f : 1;
            if (step % 2 == 0) decisions[0] = agents[0].Act(ref obs[0]);
            else Policy.Act(agents, obs, decisions);
            foreach (uint word in MemoryMarshal.Cast<Policy.Decision, uint>(decisions)) hash = (hash ^ word) * 16777619;
        }
        long garbage = GC.GetAllocatedBytesForCurrentThread() - before;
        obs[0].Obs[0] = float.NaN;
        try { agents[0].Act(ref obs[0]); }
        catch (Policy.Error error) { Console.WriteLine(hash + " " + garbage + " " + error.Status + " " + agents[0].T); }
    }
}
