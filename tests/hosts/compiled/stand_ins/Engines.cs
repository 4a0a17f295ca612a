// Stands in for as much of Unity and Godot as the game guide's scripts use, so that they are type-checked.
namespace UnityEngine
{
    public class MonoBehaviour {}
    public struct Vector3
    {
        public float x, z;
        public Vector3(float x, float y, float z) { this.x = x; this.z = z; }
    }
    public class Rigidbody
    {
        public Vector3 position, linearVelocity;
        public void AddForce(Vector3 force) {}
    }
    public class HingeJoint { public float angle, velocity; }
    public static class Mathf { public const float Deg2Rad = 0.017453292f; }
}

namespace Godot
{
    public class ExportAttribute : System.Attribute {}
    public struct Vector2
    {
        public float X;
        public Vector2(float x, float y) { X = x; }
    }
    public class RigidBody2D
    {
        public Vector2 Position, LinearVelocity;
        public float Rotation, AngularVelocity;
        public void ApplyCentralForce(Vector2 force) {}
        public virtual void _Ready() {}
        public virtual void _PhysicsProcess(double delta) {}
    }
}
