<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>

  <groupId>dev.podherd</groupId>
  <artifactId>podherd-parent</artifactId>
  <version>0.3.0</version>
  <packaging>pom</packaging>
  <description>podherd's clients for the JVM</description>

  <modules>
    <module>stubs</module>
    <module>client</module>
    <module>scala/2.12</module>
    <module>scala/2.13</module>
    <module>kyuubi-stand-ins</module>
    <module>kyuubi</module>
  </modules>

  <properties>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
    <!-- Java, gRPC, protobuf and Scala 2.12 are no newer than Kyuubi's: the plug-in runs on those. -->
    <maven.compiler.release>8</maven.compiler.release>
    <maven.compiler.testRelease>17</maven.compiler.testRelease>
    <grpc.version>1.76.2</grpc.version>
    <protobuf.version>3.25.8</protobuf.version>
    <scala.version>2.12.19</scala.version>
    <!-- Tests are short: compiling them well costs more than it saves. -->
    <argLine>-XX:TieredStopAtLevel=1 -XX:+UseSerialGC</argLine>
  </properties>

  <dependencyManagement>
    <dependencies>
      <dependency>
        <groupId>io.grpc</groupId>
        <artifactId>grpc-bom</artifactId>
        <version>${grpc.version}</version>
        <type>pom</type>
        <scope>import</scope>
      </dependency>
    </dependencies>
  </dependencyManagement>

  <dependencies>
    <dependency>
      <groupId>org.junit.jupiter</groupId>
      <artifactId>junit-jupiter</artifactId>
      <version>5.14.2</version>
      <scope>test</scope>
    </dependency>
  </dependencies>

  <build>
    <pluginManagement>
      <plugins>
        <plugin>
          <artifactId>maven-compiler-plugin</artifactId>
          <version>3.14.1</version>
          <configuration>
            <failOnWarning>true</failOnWarning>
            <compilerArgs>
              <!-- "options" only says, on a new JDK, that Java 8 is old. -->
              <arg>-Xlint:all,-options</arg>
            </compilerArgs>
          </configuration>
        </plugin>
        <plugin>
          <artifactId>maven-resources-plugin</artifactId>
          <version>3.3.1</version>
        </plugin>
        <plugin>
          <artifactId>maven-jar-plugin</artifactId>
          <version>3.4.2</version>
        </plugin>
        <plugin>
          <artifactId>maven-install-plugin</artifactId>
          <version>3.1.4</version>
        </plugin>
        <plugin>
          <artifactId>maven-deploy-plugin</artifactId>
          <version>3.1.4</version>
        </plugin>
        <plugin>
          <artifactId>maven-surefire-plugin</artifactId>
          <version>3.5.4</version>
        </plugin>
        <plugin>
          <artifactId>maven-failsafe-plugin</artifactId>
          <version>3.5.4</version>
        </plugin>
        <plugin>
          <groupId>net.alchim31.maven</groupId>
          <artifactId>scala-maven-plugin</artifactId>
          <version>4.9.2</version>
          <configuration>
            <!-- The incremental compiler first compiles itself, which takes longer than all of this. -->
            <recompileMode>all</recompileMode>
            <jvmArgs>
              <jvmArg>-XX:TieredStopAtLevel=1</jvmArg>
              <jvmArg>-XX:+UseSerialGC</jvmArg>
            </jvmArgs>
            <args>
              <arg>-Xlint</arg>
              <arg>-deprecation</arg>
              <arg>-feature</arg>
              <arg>-Xfatal-warnings</arg>
            </args>
          </configuration>
          <executions>
            <execution>
              <goals>
                <goal>compile</goal>
                <goal>testCompile</goal>
              </goals>
            </execution>
          </executions>
        </plugin>
      </plugins>
    </pluginManagement>
    <plugins>
      <plugin>
        <groupId>com.diffplug.spotless</groupId>
        <artifactId>spotless-maven-plugin</artifactId>
        <version>3.5.0</version>
        <!-- One run from here covers every folder: mvn -N spotless:apply -->
        <inherited>false</inherited>
        <configuration>
          <java>
            <includes>
              <include>**/src/**/*.java</include>
            </includes>
            <googleJavaFormat>
              <version>1.28.0</version>
            </googleJavaFormat>
          </java>
          <scala>
            <includes>
              <include>**/src/**/*.scala</include>
            </includes>
            <scalafmt>
              <version>3.8.1</version>
              <file>.scalafmt.conf</file>
            </scalafmt>
          </scala>
        </configuration>
      </plugin>
    </plugins>
  </build>

  <profiles>
    <!-- The tests named *IT need a control plane: see scripts/tiers/jvm. -->
    <profile>
      <id>control-plane</id>
      <activation>
        <property>
          <name>env.PODHERD_TEST_KUBECONFIG</name>
        </property>
      </activation>
      <build>
        <plugins>
          <plugin>
            <artifactId>maven-failsafe-plugin</artifactId>
            <executions>
              <execution>
                <goals>
                  <goal>integration-test</goal>
                  <goal>verify</goal>
                </goals>
              </execution>
            </executions>
          </plugin>
        </plugins>
      </build>
    </profile>
  </profiles>
</project>
